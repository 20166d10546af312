"""JAX's arrays, which are sources only. Needs JAX."""

import jax.numpy as jnp
import numpy as np
import pytest

import rmacore as rma

WHOLE = rma.Block((4,), (1,))


@pytest.fixture
def team():
    with rma.init("shm", timeout=30) as team:
        yield team


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_an_array_is_sent_by_every_call_and_never_written(team, dtype):
    array, window = jnp.arange(4).astype(dtype), team.window(4, dtype)
    window.at(0).put(array)
    results = [
        window.local,
        rma.local(array).get(),
        team.broadcast(array),
        team.alltoallv(array, [4])[0],
        team.router().send(array, [0] * 4).arrays,
        rma.gather(team, array, WHOLE),
    ]
    for result in results:
        assert (result.dtype, result.tolist()) == (array.dtype, [0, 1, 2, 3])
    for write in window.at(0).get, lambda out: rma.plan_reshard(team, window, WHOLE, out, WHOLE):
        with pytest.raises(ValueError, match="read-only"):
            write(array)


def test_a_plan_follows_each_steps_new_array_and_refuses_a_deleted_one(team):
    array = jnp.ones(4, "bfloat16")
    target = np.zeros(4, array.dtype)
    plan, new = rma.plan_reshard(team, array, WHOLE, target, WHOLE), array + 1
    array.delete()
    with pytest.raises(rma.RmaError, match=r"source has moved or been freed.*bind"):
        plan.run()
    with pytest.raises(TypeError, match="deleted"):
        plan.bind()
    plan.bind(new).run()
    assert target.tolist() == [2] * 4
