"""A plugin that checks what it is handed against API version 1 still gets every atomic."""

PLUGIN = """
from rmacore import api, toolkit

def check(reduction):
    assert type(reduction) is api.Reduction, reduction
    assert reduction.op in ("sum", "min", "max") and reduction.dtype.kind != "m", reduction

class Queue(toolkit.HostQueue):
    def accumulate(self, source, target, reduction, signal, done):
        check(reduction)
        super().accumulate(source, target, reduction, signal, done)

class Transport(toolkit.MappedTransport):
    def accumulate(self, source, target, reduction, signal, done):
        check(reduction)
        super().accumulate(source, target, reduction, signal, done)

    def copy(self, source, target, reduction=None):
        if reduction:
            check(reduction)
        super().copy(source, target, reduction)

    def fetch(self, word, width, op, operand, expected=0):
        assert op in ("add", "cas") and 0 <= min(operand, expected), (op, operand, expected)
        self.fetches = getattr(self, "fetches", 0) + 1
        return super().fetch(word, width, op, operand, expected)

    def stream(self, foreign=None):
        return Queue(self)

class Backend(api.Backend):
    api_version = 1

    def probe(self, variant):
        return Transport.capabilities

    def join(self, request):
        return Transport(request)

@api.hookimpl
def rmacore_backend():
    return Backend()
"""

COUNTS_FETCHES = """
import rmacore as rma

with rma.init() as team:
    region = team.window(3, "i8").at(0)
    region[0].fetch_add(1), region.compare_swap(0, 1)
    print(team._group.transport.fetches)
"""


def test_it_is_handed_nothing_new_and_does_its_own_atomics(shell):
    shell.write("site/rmacore_strict.py", PLUGIN)
    shell.write("site/strict-1.dist-info/METADATA", "Name: strict\nVersion: 1\n")
    shell.write("site/strict-1.dist-info/entry_points.txt", "[rmacore]\nstrict = rmacore_strict\n")
    env = {"PYTHONPATH": str(shell.folder / "site")}
    suite = *shell.rmacore, "conformance", "strict", "-n", 2, "-q", "test_atomics.py"
    assert " passed" in shell.output(*suite, env=env)
    env["RMACORE_BACKEND"] = "strict"
    assert shell.output(*shell.python, "-c", COUNTS_FETCHES, env=env) == "4\n"
