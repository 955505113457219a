"""dm-haiku's own modules and nets as cases, with what each of them promises."""

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np

from haiku_models.battery import Case, Causality, Padding, Permutation

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(4, 6)).astype(np.float32)
SEQUENCES = RNG.normal(size=(4, 5, 3)).astype(np.float32)
IMAGES = RNG.normal(size=(4, 6, 6, 3)).astype(np.float32)
VOLUMES = RNG.normal(size=(2, 3, 3, 3, 2)).astype(np.float32)
TOKENS = RNG.integers(0, 7, (4, 5))
ALONE = {"batch_independence": True, "data_parallel": True}


def layer(make, inputs, **declared):
    return Case(lambda x: make()(x), (inputs,), **ALONE | declared)


def unrolled(make, inputs=SEQUENCES, unroll=hk.dynamic_unroll, cast=False):
    def forward(x):
        core = make()
        state = core.initial_state(len(x))
        state = jax.tree.map(lambda zeros: zeros.astype(x.dtype), state) if cast else state
        return unroll(core, x, state, time_major=False)

    return Case(forward, (inputs,), causality=Causality(1, (1, None)), **ALONE)


def attention(x, real=None, causal=False):
    mask = None if real is None else real[:, None, None, :]
    if causal:
        mask = np.tril(np.ones((1, 1, x.shape[1], x.shape[1]), bool))
    module = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
    return module(x, x, x, mask)


def batch_norm(x, **options):
    return hk.BatchNorm(True, True, 0.9, **options)(x, is_training=True)


def trained_then_evaluated(x):
    norm = hk.BatchNorm(True, True, 0.9)
    return norm(x, is_training=True), norm(x / 2, is_training=False)


def stacked(x):
    return hk.layer_stack(3)(lambda x: jnp.tanh(hk.Linear(x.shape[-1])(x)))(x)


def resetting(x, resets):
    core = hk.ResetCore(hk.GRU(3))
    return hk.dynamic_unroll(core, (x, resets), core.initial_state(len(x)), time_major=False)[0]


def resnet(x, **options):
    sizes = {"blocks_per_group": (1, 1, 1, 1), "channels_per_group": (8, 8, 8, 8)}
    stem = {"initial_conv_config": {"output_channels": 8, "kernel_shape": 3}}
    return hk.nets.ResNet(num_classes=3, **sizes, **stem, **options)(x, is_training=True)


def conv_lstm():
    return hk.Conv1DLSTM((6,), 2, 3)


def mobile_net(x):
    return hk.nets.MobileNetV1((2,), (8,), num_classes=3)(x, is_training=True)


def with_float32_norms(forward):
    def wrapped(x):
        wide = jnp.promote_types(x.dtype, jnp.float32)
        with hk.mixed_precision.push_policy(hk.BatchNorm, jmp.Policy(wide, wide, x.dtype)):
            return forward(x)

    return wrapped


JUNK = RNG.normal(size=(4, 2, 3)).astype(np.float32)
LAYERS = {
    "Linear": layer(lambda: hk.Linear(3), ROWS),
    "Bias": layer(hk.Bias, ROWS),
    "MLP": layer(lambda: hk.nets.MLP([5, 3]), ROWS),
    "MLP with dropout": Case(
        lambda x: hk.nets.MLP([5, 3])(x, dropout_rate=0.3, rng=hk.next_rng_key()),
        (ROWS,),
        batch_independence=True,
    ),
    "Sequential": layer(lambda: hk.Sequential([hk.Flatten(), hk.Linear(3), jax.nn.gelu]), IMAGES),
    "BatchApply": layer(lambda: hk.BatchApply(hk.Linear(3)), SEQUENCES, causality=Causality()),
    "layer_stack": Case(stacked, (ROWS,), **ALONE),
    "Conv1D": layer(
        lambda: hk.Conv1D(3, 3, padding=hk.pad.causal), SEQUENCES, causality=Causality()
    ),
    "Conv2D": layer(lambda: hk.Conv2D(3, 3, stride=2), IMAGES),
    "Conv3D": layer(lambda: hk.Conv3D(2, 2), VOLUMES),
    "Conv1DTranspose": layer(lambda: hk.Conv1DTranspose(2, 3, stride=2), SEQUENCES),
    "Conv2DTranspose": layer(lambda: hk.Conv2DTranspose(2, 3), IMAGES),
    "DepthwiseConv2D": layer(lambda: hk.DepthwiseConv2D(2, 3), IMAGES),
    "SeparableDepthwiseConv2D": layer(lambda: hk.SeparableDepthwiseConv2D(1, 3), IMAGES),
    "MaxPool": layer(lambda: hk.MaxPool((2, 2, 1), (2, 2, 1), "SAME"), IMAGES),
    "AvgPool": layer(lambda: hk.AvgPool((2, 2, 1), (2, 2, 1), "VALID"), IMAGES),
    "BatchNorm": Case(batch_norm, (IMAGES,), permutation=Permutation(0, 0)),
    "BatchNorm over devices": Case(
        lambda x: batch_norm(x, cross_replica_axis="i"), (IMAGES,), axis_name="i"
    ),
    "BatchNorm evaluating": Case(trained_then_evaluated, (IMAGES,)),
    "LayerNorm": layer(lambda: hk.LayerNorm(-1, True, True), ROWS),
    "GroupNorm": layer(lambda: hk.GroupNorm(3), IMAGES),
    "InstanceNorm": layer(lambda: hk.InstanceNorm(True, True), IMAGES),
    "RMSNorm": layer(lambda: hk.RMSNorm(-1), ROWS),
    "SpectralNorm": Case(lambda x: hk.SpectralNorm()(x), (ROWS,)),
    "ExponentialMovingAverage": Case(lambda x: hk.ExponentialMovingAverage(0.9)(x), (ROWS,)),
    "Embed": layer(lambda: hk.Embed(7, 3), TOKENS, causality=Causality()),
    "MultiHeadAttention": Case(
        attention,
        (SEQUENCES, np.ones((4, 5), bool)),
        permutation=Permutation(1, 1),
        padding=Padding((np.concatenate([SEQUENCES, JUNK], 1), np.tile(np.arange(7) < 5, (4, 1)))),
        **ALONE,
    ),
    "causal MultiHeadAttention": Case(attention, (SEQUENCES, None, True), causality=Causality()),
}

PICTURES = RNG.normal(size=(4, 16, 16, 3)).astype(np.float32)
NETS = {
    "VanillaRNN": unrolled(lambda: hk.VanillaRNN(3), unroll=hk.static_unroll),
    "LSTM": unrolled(lambda: hk.LSTM(3)),
    "GRU": unrolled(lambda: hk.GRU(3)),
    "DeepRNN": unrolled(lambda: hk.DeepRNN([hk.LSTM(3), jax.nn.relu, hk.GRU(2)])),
    "Conv1DLSTM": unrolled(conv_lstm, IMAGES, cast=True),
    "ResetCore": Case(resetting, (SEQUENCES, TOKENS == 0), causality=Causality(), **ALONE),
    "VectorQuantizer": Case(lambda x: hk.nets.VectorQuantizer(6, 5, 0.25)(x, True), (ROWS,)),
    "VectorQuantizerEMA": Case(
        lambda x: hk.nets.VectorQuantizerEMA(6, 5, 0.25, 0.9)(x, True), (ROWS,)
    ),
    "ResNet v1": Case(lambda x: resnet(x, bottleneck=False), (PICTURES,)),
    "ResNet v2": Case(lambda x: resnet(x, resnet_v2=True), (PICTURES,)),
    "MobileNetV1": Case(with_float32_norms(mobile_net), (IMAGES,)),
}

# Each fails `dtypes` rightly: the module at fault, and words of the finding.
REAL_FAULTS = {
    "a decay that rounds to 1": (
        Case(mobile_net, (IMAGES,)),
        "mobile_net_v1/batch_norm/~/mean_ema",
        "its new state 'average' has nan",
    ),
    "a variance lost beside the mean": (
        Case(batch_norm, (IMAGES / 10 + 3,)),
        "batch_norm",
        "forward",
    ),
    "a first state that is always float32": (
        unrolled(conv_lstm, IMAGES),
        "conv1_dlstm",
        "to have the same dtypes",
    ),
}
