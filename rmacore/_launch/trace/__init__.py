"""``rmacore run --trace``: a timeline of every rank, in the Trace Event format that Perfetto opens.

Proxies stand between the core and the backend, so nothing else knows of tracing, and it costs
nothing when it is off.
"""
