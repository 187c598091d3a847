import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import RNN_OPS, check_golden, golden_names

import jaxgrad as jg
from jaxgrad import convert

CASES = [("kernel", "float64"), ("kernel", "float32"), ("reference", "float64")]


@pytest.mark.parametrize(("implementation", "dtype"), CASES)
@pytest.mark.parametrize("name", golden_names("rnn"))
def test_rnn(name, implementation, dtype):
    def run(meta, inputs):
        cell = meta["cell"].removeprefix("rnn_")
        layers = convert.rnn_from_torch({key: w for key, w in inputs.items() if key.startswith(("weight", "bias"))})
        states = list(map(jg.LSTMState, inputs["h0"], inputs["c0"]) if cell == "lstm" else inputs["h0"])
        both = len(states) > len(layers)
        y, states = jg.stacked(
            RNN_OPS[cell],
            inputs["x"].swapaxes(0, 1),
            layers,
            list(zip(states[::2], states[1::2], strict=True)) if both else states,
            lengths=inputs.get("lengths"),
            implementation=implementation,
        )
        finals = [state for pair in states for state in pair] if both else states
        finals = jax.tree.map(lambda *parts: jnp.stack(parts), *finals)
        return {"y": y.swapaxes(0, 1)} | ({"h_n": finals.h, "c_n": finals.c} if cell == "lstm" else {"h_n": finals})

    check_golden(name, dtype, run)


@pytest.mark.parametrize(("implementation", "dtype"), CASES)
@pytest.mark.parametrize("name", golden_names("egru"))
def test_egru(name, implementation, dtype):
    def run(meta, inputs):
        keys = ("kernel", "recurrent_kernel", "bias", "recurrent_bias", "thr")
        zeros = jnp.zeros_like(inputs["y0"])
        out, _ = jg.egru(
            inputs["x"].swapaxes(0, 1),
            *convert.egru_from_evnn({key: inputs[key] for key in keys}),
            jg.EGRUState(inputs["y0"], zeros, zeros),
            dampening=meta["dampening_factor"],
            support=meta["pseudo_derivative_support"],
            zoneout_mask=inputs["zoneout_mask"].swapaxes(0, 1) if "zoneout_mask" in inputs else None,
            implementation=implementation,
        )
        return {key: y.swapaxes(0, 1) for key, y in out._asdict().items()}

    got, want = check_golden(name, dtype, run)
    np.testing.assert_array_equal(got["events"], want["events"])
