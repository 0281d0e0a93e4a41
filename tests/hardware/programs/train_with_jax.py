"""Fits a linear model with JAX, with an OpenTelemetry span for each update."""

import jax
import jax.numpy as jnp
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider


def compute_loss(weights, inputs):
    return jnp.tanh((inputs * weights).sum(axis=1)).var()


@jax.jit
def update_weights(weights, inputs):
    return weights - 0.1 * jax.grad(compute_loss)(weights, inputs)


trace.set_tracer_provider(TracerProvider())
inputs = jax.random.normal(jax.random.key(0), (4096, 1024))
weights = update_weights(jnp.ones(1024) / 32, inputs).block_until_ready()
for index in range(3):
    with trace.get_tracer(__name__).start_as_current_span(f"request {index}"):
        weights = update_weights(weights, inputs).block_until_ready()
