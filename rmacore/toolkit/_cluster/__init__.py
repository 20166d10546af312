"""A cluster is nodes joined by a link. All that is not particular to one network is here."""
