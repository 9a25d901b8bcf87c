"""Decoders with recurrent layers, each as an ONNX graph and as plain NumPy in float64."""

import functools
from dataclasses import dataclass

import numpy as np

from tests.command.codes import normal
from tests.command.decoders import Decoder, replaced
from tests.command.sharding import weight

HIDDEN = Decoder.hidden


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@dataclass(frozen=True)
class Convolution:
    """In the nodes of a layer, `#` stands for its suffix. They make `change#` of `input#`."""

    taps: int = 4

    nodes = """
        wide# = MatMul(input#, w_in#)  channels# = Transpose<perm = [0, 2, 1]>(wide#)
        filtered#, present_state# = com.microsoft.CausalConvWithState<activation = "silu">(
            channels#, taps#, shift#, past_state#)
        result# = Transpose<perm = [0, 2, 1]>(filtered#)  change# = MatMul(result#, w_out#)"""

    @property
    def state(self):
        return [48, self.taps - 1]

    def draw_weights(self, random):
        return {
            "w_in": weight(random, HIDDEN, 48),
            "taps": normal(random, (48, 1, self.taps)) / 2,
            "shift": normal(random, 48),
            "w_out": weight(random, 48, HIDDEN),
        }

    def change(self, x, w):
        padded = np.pad(x @ w["w_in"], [(self.taps - 1, 0), (0, 0)])
        sums = w["shift"] + sum(padded[tap : tap + len(x)] * w["taps"][:, 0, tap] for tap in range(self.taps))
        return sums * sigmoid(sums) @ w["w_out"]


@dataclass(frozen=True)
class DeltaRule:
    """Gated linear attention with 4 heads. It forgets slowly, so a wrong state shows for long."""

    nodes = """
        q_all# = MatMul(input#, w_q#)  k_raw# = MatMul(input#, w_k#)  v_all# = MatMul(input#, w_v#)
        k_bent# = Tanh(k_raw#)  k_all# = Mul(k_bent#, shortening#)
        forgetting# = MatMul(input#, w_decay#)  share# = Sigmoid(forgetting#)  decay# = Mul(share#, fastest#)
        learning# = MatMul(input#, w_rate#)  rate# = Sigmoid(learning#)
        result#, present_state# = com.microsoft.LinearAttention<
            q_num_heads = 4, kv_num_heads = 4, scale = 0.5, update_rule = "gated_delta"
        >(q_all#, k_all#, v_all#, past_state#, decay#, rate#)
        change# = MatMul(result#, w_out#)"""
    state = (4, 8, 6)

    def draw_weights(self, random):
        columns = {"w_q": 32, "w_k": 32, "w_v": 24, "w_decay": 4, "w_rate": 4}
        weights = {name: weight(random, HIDDEN, count) for name, count in columns.items()}
        return weights | {"w_out": weight(random, 24, HIDDEN), "shortening": 8**-0.5, "fastest": -0.1}

    def change(self, x, w):
        q, k, v = ((x @ w[f"w_{name}"]).reshape(len(x), 4, -1) for name in "qkv")
        decays, rates = np.exp(w["fastest"] * sigmoid(x @ w["w_decay"])), sigmoid(x @ w["w_rate"])
        state, results = np.zeros(self.state), []
        for query, key, value, decay, rate in zip(q, np.tanh(k) * w["shortening"], v, decays, rates):
            state *= decay[:, None, None]
            update = rate[:, None] * (value - np.einsum("hk,hkv->hv", key, state))
            state += key[:, :, None] * update[:, None, :]
            results.append(0.5 * np.einsum("hk,hkv->hv", query, state).ravel())
        return np.array(results) @ w["w_out"]


@dataclass(frozen=True)
class Hybrid(Decoder):
    """It has a recurrent layer before its attentions, and one after. `forward` takes only whole sequences."""

    first: object = Convolution()
    last: object = DeltaRule()

    @functools.cached_property
    def _recurrent_weights(self):
        random = np.random.default_rng(4)
        return {
            place: {name: np.array(value, np.float32) for name, value in layer.draw_weights(random).items()}
            for place, layer in (("first", self.first), ("last", self.last))
        }

    def _before_layers(self, x):
        return x + self.first.change(x, self._recurrent_weights["first"])

    def _after_layers(self, x):
        return x + self.last.change(x, self._recurrent_weights["last"])

    def _nodes(self):
        first, last = self.first.nodes.replace("#", "_first"), self.last.nodes.replace("#", "_last")
        end = f"x_{self.layers}"
        text = replaced(
            super()._nodes(),
            (
                "x_0 = Identity(embedded)",
                f"input_first = Identity(embedded) {first} x_0 = Add(embedded, change_first)",
            ),
            (f"({end}, gain)", "(changed_last, gain)"),
            (
                "final =",
                f"input_last = Identity({end}) {last} changed_last = Add({end}, change_last)  final =",
            ),
        )
        # Without attention it needs no positions.
        return (
            text
            if self.layers
            else "embedded = Gather(embedding, input_ids) " + text[text.index("input_first =") :]
        )

    def build(self, build, *edits):
        tensors, shapes = {}, {}
        for place, layer in ("first", self.first), ("last", self.last):
            tensors |= {f"{name}_{place}": value for name, value in self._recurrent_weights[place].items()}
            tensors[f"past_state_{place}"] = np.float32(0)
            shapes[f"past_state_{place}"] = ["batch", *layer.state]
        return super().build(build, *edits, tensors=tensors, shapes=shapes)
