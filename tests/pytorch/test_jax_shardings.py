"""``plan_tensors`` on JAX arrays that are sharded over the devices of one process. Needs JAX."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import rmacore as rma

AXES = [None, "x", "y", ("x", "y"), ("y", "x")]
# Before any test uses a device, since all are collected first.
jax.config.update("jax_num_cpu_devices", 6)


@pytest.fixture
def team():
    with rma.init("shm", timeout=30) as team:
        yield team


def sharded(values, *axes, **options):
    mesh = jax.make_mesh((2, 3), ("x", "y"), (AxisType.Explicit,) * 2)
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes, **options)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_sharding(team, dtype):
    whole = np.arange(6 * 12 * 2).reshape(6, 12, 2).astype(dtype)
    send = {
        f"{rows} {columns}": sharded(whole, rows, columns)
        for rows, columns in itertools.product(AXES, AXES)
        if not {*(rows or ())} & {*(columns or ())}
    }
    send |= {"on one device": jax.device_put(whole)}
    targets = {name: np.zeros((4, 9, 2), "f2") for name in send}
    receive = {name: rma.Part(target, (1, 2, 0)) for name, target in targets.items()}
    send["scalar"], receive["scalar"] = sharded(whole[0, 1, 1]), np.zeros((), dtype)
    rma.plan_tensors(team, send=send, receive=receive, cast=True).run()
    for name, target in targets.items():
        np.testing.assert_array_equal(target, whole[1:5, 2:11].astype("f2"), name)
    assert receive["scalar"] == 3


def test_each_step_binds_its_new_arrays(team):
    whole, target = np.arange(12, dtype="f4"), np.zeros(12, "f4")
    first = sharded(whole, "y")
    plan = rma.plan_tensors(team, send={"w": first}, receive={"w": target})
    first.delete()
    with pytest.raises(rma.RmaError, match=r"send\['w'\].*bind"):
        plan.run()
    with pytest.raises(TypeError, match=r"send\['w'\] has been deleted"):
        plan.bind()
    with pytest.raises(ValueError, match="starts at"):
        plan.bind(send={"w": sharded(whole, "x")})
    plan.bind(send={"w": sharded(whole, "y") * 2}).run()
    np.testing.assert_array_equal(target, 2 * whole)


def test_a_target_and_an_unreduced_array_are_refused(team):
    values = np.ones((6, 6), "f4")
    with pytest.raises(TypeError, match=r"receive\['w'\].*immutable"):
        rma.plan_tensors(team, send={"w": values}, receive={"w": sharded(values, "x")})
    left, right = sharded(values, None, "x"), sharded(values, "x", None)
    unreduced = NamedSharding(left.sharding.mesh, PartitionSpec(None, None, unreduced={"x"}))
    terms = jax.numpy.dot(left, right, out_sharding=unreduced)
    with pytest.raises(ValueError, match=r"send\['w'\] is unreduced"):
        rma.plan_tensors(team, send={"w": terms}, receive={"w": values})
