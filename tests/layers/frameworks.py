"""One way to drive the layers of both frameworks."""

import equinox as eqx
import jax
import pytest
from helpers import NeedsFlax, nnx

import jaxgrad.equinox


class Flax:
    layers = NeedsFlax("jaxgrad.nnx")

    @classmethod
    def make(cls, name, *sizes, seed=0, **options):
        return nnx.jit(lambda: getattr(cls.layers, name)(*sizes, rngs=nnx.Rngs(seed), **options))()

    @staticmethod
    def split(model):
        """The parameters, and a function from them to the model."""
        structure, params, rest = nnx.split(model, nnx.Param, ...)
        return nnx.to_pure_dict(params), lambda params: nnx.merge(structure, params, rest, copy=True)

    @staticmethod
    def for_inference(model):
        return nnx.view(model, deterministic=True)

    @staticmethod
    def randomness(seed):
        return {"rngs": jax.random.key(seed)}


class Equinox:
    layers = jaxgrad.equinox

    @classmethod
    def make(cls, name, *sizes, seed=0, **options):
        key = {} if name == "Dropout" else {"key": jax.random.key(seed)}
        return eqx.filter_jit(lambda: getattr(cls.layers, name)(*sizes, **key, **options))()

    @staticmethod
    def split(model):
        return model.params, lambda params: eqx.tree_at(lambda m: m.params, model, params)

    for_inference = staticmethod(eqx.nn.inference_mode)

    @staticmethod
    def randomness(seed):
        return {"key": jax.random.key(seed)}


both_frameworks = pytest.mark.parametrize("framework", [Flax, Equinox])


def by_name(params):
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(params)}


def with_parameters(framework, model, named):
    params, merge = framework.split(model)
    assert by_name(params).keys() == named.keys()
    return merge(jax.tree.unflatten(jax.tree.structure(params), [named[name] for name in by_name(params)]))
