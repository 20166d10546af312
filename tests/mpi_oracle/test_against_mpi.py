"""Datatypes against the installed MPI library's ``Pack`` and ``Get_extent``. Needs mpi4py."""

import itertools
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util.dtlib import from_numpy_dtype

import rmacore as rma
from rmacore import Datatype
from rmacore._conformance.typemaps import Recipe, build, listing, random_recipe

OPEN_MPI = MPI.get_vendor()[0] == "Open MPI"
# Open MPI packs complex numbers from the wrong place if a stride is no multiple of their size.
BASICS = ("u1", "i2", "i4", "f4", "f8") if OPEN_MPI else ("u1", "i2", "i4", "f8", "c16")
MEMORY = np.random.default_rng(0).integers(0, 256, 2**22, dtype="u1")
ORIGIN = MEMORY.size // 2


@pytest.fixture
def kept():
    """Frees, after the test, the MPI datatypes that it is given."""
    with ExitStack() as stack:

        def keep(handle):
            stack.callback(handle.free)
            return handle

        yield keep


def made_by_mpi(recipe, kept):
    if isinstance(recipe, str):
        return kept(from_numpy_dtype(recipe))
    name, arguments = recipe.constructor, list(recipe.arguments)
    if name == "struct":
        bases = [made_by_mpi(base, kept) for base in arguments.pop()]
        return kept(MPI.Datatype.Create_struct(*arguments, bases))
    if name == "subarray":
        arguments.append(MPI.ORDER_C if arguments.pop() == "C" else MPI.ORDER_F)
    base = made_by_mpi(arguments.pop({"resized": 0, "subarray": 3}.get(name, -1)), kept)
    return kept(getattr(base, f"Create_{name}")(*arguments))


def packed_by_mpi(handle, count=2):
    out = np.empty(count * handle.size, "u1")
    # Unlike Pack, a message takes a count, so it serves extents of any sign.
    if handle.extent > 0 and handle.size:
        handle.Commit().Pack(MEMORY[ORIGIN:][: count * handle.extent], out, 0, MPI.COMM_SELF)
    elif handle.size:
        message = [MEMORY[ORIGIN:], count, handle.Commit()]
        MPI.COMM_SELF.Sendrecv(message, 0, recvbuf=[out, MPI.PACKED])
    return out.tobytes()


def packed(datatype, count=2):
    return rma.pack(rma.typed(MEMORY, datatype, count, ORIGIN)).tobytes()


def assert_same(datatype, handle, about=None):
    assert (datatype.size, datatype.lb, datatype.extent) == (handle.size, *handle.Get_extent()), (
        about
    )
    assert packed(datatype) == packed_by_mpi(handle), about


def nodes(recipe):
    """Each constructor call in a recipe, with its bases."""
    items = itertools.chain(*(a if isinstance(a, list) else [a] for a in recipe.arguments))
    bases = [item for item in items if isinstance(item, Recipe | str) and item not in ("C", "F")]
    yield recipe, [listing(base) for base in bases]
    for base in bases:
        if isinstance(base, Recipe):
            yield from nodes(base)


def mispacked(recipe):
    """Whether this library is known to pack the wrong bytes for it, or to crash."""
    for node, bases in nodes(recipe):
        name, arguments = node
        if OPEN_MPI and name.endswith("vector"):
            if arguments[2] * (bases[0].extent if name == "vector" else 1) == -1:
                return True
        elif not OPEN_MPI and any(base.extent < 0 or not base.entries for base in bases):
            return True
    return False


def disputed(recipe):
    """Whether this library is known to depart from the standard's bounds: see docs/datatypes.md."""
    for node, bases in nodes(recipe):
        (name, arguments), made = node, listing(node)
        unaligned = name[0] == "h" or name == "struct"
        unaligned = unaligned and np.any(np.array(arguments[2 if name == "hvector" else 1]) % 8)
        if not made.entries or (unaligned and name != "struct" and not made.sticky):
            return True
        if name == "struct":
            starts = [at + base.lb for at, base in zip(arguments[1], bases, strict=True)]
            if OPEN_MPI and starts[0] != min(starts) and not made.sticky:
                return True
            alike = len({dtype for _, dtype in made.entries}) == 1
            if not OPEN_MPI and unaligned and (alike or made.sticky):
                return True
            if not OPEN_MPI and made.sticky and not all(base.sticky for base in bases):
                return True
    return False


def recipes(count):
    for seed in range(count):
        yield random_recipe(np.random.default_rng(seed), 1 + seed % 3, BASICS, (1, 8)[seed % 2])


def test_the_same_constructors_give_the_same_bounds_and_bytes(kept):
    compared = [
        recipe for recipe in recipes(1200) if not mispacked(recipe) and not disputed(recipe)
    ]
    assert len(compared) > 700
    for recipe in compared:
        assert_same(build(recipe), made_by_mpi(recipe, kept), recipe)


def test_from_mpi_keeps_the_librarys_own_bounds(kept):
    for recipe in itertools.filterfalse(mispacked, recipes(500)):
        handle = made_by_mpi(recipe, kept)
        assert_same(Datatype.from_mpi(handle), handle, recipe)


def test_to_mpi_keeps_the_standards_bounds(kept):
    for recipe in recipes(500):
        datatype = build(recipe)
        handle = kept(datatype.to_mpi())
        assert Datatype.from_mpi(handle) == datatype, recipe
        if OPEN_MPI or all(base.extent >= 0 for _, bases in nodes(recipe) for base in bases):
            assert_same(datatype, handle, recipe)


def test_to_mpi_avoids_a_stride_of_minus_one_byte(kept):
    datatype = Datatype.vector(3, 2, -1, "u1")
    assert_same(datatype, kept(datatype.to_mpi()))


def test_darray(kept):
    rng = np.random.default_rng(0)
    kinds = [MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_NONE]
    for _ in range(60):
        sizes = rng.integers(1, 10, rng.integers(1, 4)).tolist()
        how = rng.choice(kinds, len(sizes)).tolist()
        grid = [1 if kind == MPI.DISTRIBUTE_NONE else int(rng.integers(1, 4)) for kind in how]
        blocks = []
        for size, kind, parts in zip(sizes, how, grid, strict=True):
            least = -(-size // parts) if kind == MPI.DISTRIBUTE_BLOCK else 1
            blocks.append(int(rng.choice([MPI.DISTRIBUTE_DFLT_DARG, least, least + 1])))
        order, ranks = int(rng.choice([MPI.ORDER_C, MPI.ORDER_F])), int(np.prod(grid))
        for rank in range(ranks):
            given = ranks, rank, sizes, how, blocks, grid, order
            handle = kept(MPI.FLOAT.Create_darray(*given))
            assert_same(Datatype.from_mpi(handle), handle, given)


@pytest.mark.parametrize(
    "make",
    [
        lambda: MPI.DOUBLE.Create_indexed_block(2, [5, 0, 9]),
        lambda: MPI.INT.Create_hindexed_block(3, [40, -8]),
        lambda: MPI.SHORT.Dup(),
        lambda: MPI.DOUBLE_INT.Create_vector(2, 1, 3),
        lambda: MPI.SHORT_INT,
        lambda: MPI.TWOINT,
        lambda: MPI.BYTE,
        lambda: MPI.CHAR,
        lambda: MPI.C_BOOL,
        lambda: MPI.Datatype.Create_f90_real(6, 30),
        lambda: MPI.Datatype.Create_f90_integer(9),
        lambda: MPI.Datatype.Create_f90_complex(6, 30),
    ],
)
def test_other_combiners_and_predefined_types(make, kept):
    handle = kept(make())
    assert_same(Datatype.from_mpi(handle), handle)


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLfdgFDG", "S1", "U1", "i1,f8", ("i2,u1", (2, 3))])
@pytest.mark.parametrize("align", [False, True])
def test_numpy_dtypes_go_there_and_back(dtype, align, kept):
    datatype = Datatype.vector(2, 2, 3, np.dtype(dtype, align=align))
    handle = kept(datatype.to_mpi())
    assert_same(datatype, handle)
    assert Datatype.from_mpi(handle) == datatype


@pytest.mark.parametrize("dtype", ["bfloat16", ">f8", "M8[s]", "S5", "e"])
def test_types_that_mpi_may_lack_keep_their_bytes(dtype, kept):
    datatype = Datatype.vector(2, 2, 3, dtype)
    assert_same(datatype, kept(datatype.to_mpi()))


def test_bad_handles(kept):
    with pytest.raises(ValueError, match="freed"):
        Datatype.from_mpi(MPI.DATATYPE_NULL)
    with pytest.raises(TypeError, match="from_mpi"):
        Datatype.contiguous(2, MPI.DOUBLE)
    deep = MPI.DOUBLE
    for _ in range(65):
        deep = kept(deep.Create_hvector(1, 1, 8))
    with pytest.raises(ValueError, match="nesting limit"):
        Datatype.from_mpi(deep)


def test_no_handle_leaks():
    """Libraries reuse the numbers of freed handles, so a leak makes the next one's grow."""
    datatype = Datatype.struct([1, 2], [0, 9], [Datatype.hvector(2, 1, 9, "i1,f8"), "S3"])
    numbers = []
    for _ in range(100):
        handle = datatype.to_mpi()
        Datatype.from_mpi(handle)
        numbers.append(handle.py2f())
        handle.Free()
    assert len(set(numbers)) < 30


def test_conversion_after_finalize_is_an_error_and_no_abort():
    script = (
        "import rmacore; from mpi4py import MPI; MPI.Finalize()\n"
        "rmacore.Datatype.contiguous(1, 'f8').to_mpi()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert "RmaError: MPI datatypes exist only" in done.stderr
