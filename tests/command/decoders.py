"""Small decoders with random weights, each as an ONNX graph and as plain NumPy in float64."""

import functools
from dataclasses import dataclass

import numpy as np

from tests.command.codes import normal
from tests.command.sharding import weight

EPSILON = 1e-5


def replaced(text, *edits):
    """Each edit is a pair of a text that must be there and what takes its place."""
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    return text


def trimming(bounds):
    """Edits that make two layers hand back only a slice of each cache."""
    edits = []
    for name in ("key_0", "value_0", "key_1", "value_1"):
        edits += [
            (
                f"present_{name} = Concat",
                f"present_{name} = Slice(whole_{name}, {bounds}, at2)  whole_{name} = Concat",
            ),
            (f"Unsqueeze(present_{name}", f"Unsqueeze(whole_{name}"),
        ]
    return edits


def softmax(scores, sinks=-np.inf):
    """A sink is one more score, whose share is dropped."""
    largest = scores.max(-1, keepdims=True)
    weights = np.exp(scores - largest)
    return weights / (weights.sum(-1, keepdims=True) + np.exp(sinks - largest))


@dataclass(frozen=True)
class Decoder:
    """Its attention is sharp and weighs much, so that one wrong key or value soon changes a token."""

    heads: int = 4
    kv_heads: int = 2
    width: int = 16
    layers: int = 2
    hidden: int = 32
    vocabulary: int = 61
    context: int = 600
    # "spelled" as PyTorch does, ONNX's operator as "causal" or "masked", or GroupQueryAttention as "grouped".
    attention: str = "spelled"
    # "spelled" as PyTorch does, ONNX's "operator", "inside" GroupQueryAttention, or None for learned rows.
    rotation: str = "spelled"
    interleaved: bool = False
    rotated: int = 0  # The columns of a head that turn, if not all.
    # From position_ids as "input", from the mask's "sum" or "cumsum", or from the length of the "past".
    positions: str = "input"
    offset: int = 0
    windows: tuple = (0, 0)  # The keys that a query sees in each layer, with its own. 0 means all.
    softcap: float = 0.0
    tied: bool = False
    dtype: str = "float32"
    attention_gain: float = 1.0
    # The rest are for "spelled" attention, but "grouped" takes sinks too.
    sinks: bool = False
    alibi: str = ""  # By the position of the "key", as in BLOOM, or by its "distance" from the query.
    shares_cache: bool = False  # Every layer reads the keys and values of the first.
    # As with LongRoPE, all of a sequence that is longer than this reads a later part of the position table.
    short_length: int = 0

    @property
    def pasts(self):
        layers = range(1 if self.shares_cache else self.layers)
        return [f"past_{kind}_{layer}" for layer in layers for kind in ("key", "value")]

    @functools.cached_property
    def weights(self):
        random = np.random.default_rng(0)
        hidden, queries, keys = self.hidden, self.heads * self.width, self.kv_heads * self.width
        rows, pairs = self.context + self.offset + self.short_length, (self.rotated or self.width) // 2
        weights = {"embedding": normal(random, (self.vocabulary, hidden))}
        if self.tied:
            weights["embedding"] /= np.sqrt(hidden)
        else:
            weights["head"] = weight(random, hidden, self.vocabulary)
        weights["bias"] = 0.1 * normal(random, self.vocabulary)
        if self.rotation:
            angles = np.outer(np.arange(rows), 100.0 ** -(np.arange(pairs) / pairs))
            if self.short_length:
                angles[self.short_length :] = angles[: -self.short_length] / 3
            weights |= {"cosines": np.cos(angles), "sines": np.sin(angles)}
        else:
            weights["places"] = normal(random, (rows, hidden))
        for layer in range(self.layers):
            weights |= {
                f"gain_{layer}": 1 + 0.1 * normal(random, hidden),
                f"wq_{layer}": 2.5 * weight(random, hidden, queries),
                f"wk_{layer}": weight(random, hidden, keys),
                f"wv_{layer}": weight(random, hidden, keys),
                f"wo_{layer}": self.attention_gain * weight(random, queries, hidden),
                f"wg_{layer}": weight(random, hidden, 2 * hidden),
                f"wu_{layer}": weight(random, hidden, 2 * hidden),
                f"wd_{layer}": weight(random, 2 * hidden, hidden),
            }
        weights["gain"] = 1 + 0.1 * normal(random, hidden)
        if self.sinks:
            weights["sinks"] = 3 + normal(random, self.heads)
        if self.alibi:
            weights["slopes"] = 0.4 ** np.arange(1, self.heads + 1).reshape(-1, 1, 1)
        return {name: value.astype(self.dtype) for name, value in weights.items()}

    def forward(self, tokens, pasts=None):
        """Gives the logits after each token, and the caches. A cache is [heads, positions, width]."""
        w = {name: value.astype(np.float64) for name, value in self.weights.items()}
        pasts = pasts or [np.zeros((self.kv_heads, 0, self.width))] * len(self.pasts)
        positions = (pasts[0].shape[1] if pasts else 0) + np.arange(len(tokens))
        distances = positions[:, None] - np.arange(positions[-1] + 1)
        rows = positions + self.offset + (self.short_length if positions[-1] >= self.short_length else 0)

        def norm(x, gain):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * gain

        def split(x):
            return x.reshape(len(tokens), -1, self.width).transpose(1, 0, 2)

        def turn(x):
            if self.rotation:
                turns = (w["cosines"] + 1j * w["sines"])[rows]
                pairs = np.arange(turns.shape[1])
                real, imaginary = (
                    (2 * pairs, 2 * pairs + 1) if self.interleaved else (pairs, pairs + len(pairs))
                )
                turned = (x[..., real] + 1j * x[..., imaginary]) * turns
                x[..., real], x[..., imaginary] = turned.real, turned.imag
            return x

        x = self._before_layers(w["embedding"][tokens] + (0 if self.rotation else w["places"][rows]))
        presents, shared = [], np.arange(self.heads) // (self.heads // self.kv_heads)
        for layer in range(self.layers):
            q, k, v = (split(norm(x, w[f"gain_{layer}"]) @ w[f"w{name}_{layer}"]) for name in "qkv")
            if layer == 0 or not self.shares_cache:
                keys = np.concatenate([pasts[2 * layer], turn(k)], 1)
                values = np.concatenate([pasts[2 * layer + 1], v], 1)
                presents += [keys, values]
            scores = turn(q) @ keys[shared].transpose(0, 2, 1) / np.sqrt(self.width)
            if self.softcap:
                scores = self.softcap * np.tanh(scores / self.softcap)
            seen = (distances >= 0) & (distances < (self.windows[layer] or np.inf))
            if self.alibi:
                scores += w["slopes"] * (-distances if self.alibi == "distance" else np.arange(keys.shape[1]))
            sinks = w["sinks"][:, None, None] if self.sinks else -np.inf
            mixed = softmax(np.where(seen, scores, -np.inf), sinks) @ values[shared]
            x = x + mixed.transpose(1, 0, 2).reshape(len(tokens), -1) @ w[f"wo_{layer}"]
            gate, up = (norm(x, w["gain"]) @ w[f"w{name}_{layer}"] for name in "gu")
            x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"wd_{layer}"]
        head = w["embedding"].T if self.tied else w["head"]
        return norm(self._after_layers(x), w["gain"]) @ head + w["bias"], presents

    def _before_layers(self, x):
        return x

    def _after_layers(self, x):
        return x

    def logits(self, tokens):
        return self.forward(tokens)[0]

    def greedy(self, prompt, count):
        tokens, (logits, caches) = [], self.forward(prompt)
        while True:
            tokens.append(int(logits[-1].argmax()))
            if len(tokens) == count:
                return tokens
            logits, caches = self.forward(tokens[-1:], caches)

    def build(self, build, *edits, tensors=None, shapes=None):
        """Saves the graph with edits to its text. `shapes` changes inputs, or makes inputs of `tensors`."""
        nodes = replaced(self._nodes(), *edits)
        inputs = {"input_ids": ["batch", "sequence"]}
        if "attention_mask" in nodes:
            inputs["attention_mask"] = ["batch", "total"]
        if "position_ids" in nodes:
            inputs["position_ids"] = ["batch", "sequence"]
        samples = {name: np.int64(0) for name in inputs}
        for name in self.pasts:
            inputs[name] = ["batch", self.kv_heads, "past", self.width]
            samples[name] = np.zeros(0, self.dtype)
        inputs |= shapes or {}
        tensors = self.weights | self._constants() | samples | (tensors or {})
        outputs = " ".join(
            ["logits", *(name.replace("past", "present") for name in inputs if "past" in name)]
        )
        return build(nodes, tensors, " ".join(inputs), outputs, inputs)

    @property
    def without_past(self):
        """Edits after which the graph reads no past."""
        edits = [(f"Concat<axis = 2>({past}, ", "Identity(") for past in self.pasts]
        return [*edits, ("past_shape = Shape(past_key_0)", ""), ("Gather(past_shape, two)", "Identity(zero)")]

    def build_merged(self, build, first=(), later=(), tensors=None):
        """As Optimum merges two graphs: one for the prompt, and one for each later token. Each has edits."""

        def branch(name, nodes):
            outputs = ["logits", *(past.replace("past", "present") for past in self.pasts)]
            nodes = replaced(nodes, *((output, f"{name}_{output}") for output in outputs))
            return f"{name} () => ({', '.join(f'{name}_{output}' for output in outputs)}) {{ {nodes} }}"

        whole = self._nodes()
        merged = f"""logits, {", ".join(self.pasts).replace("past", "present")} = If<
            then_branch = {branch("later", replaced(whole, *later))},
            else_branch = {branch("first", replaced(whole, *self.without_past, *first))}>(use_cache_branch)"""
        tensors = {"use_cache_branch": np.bool_([False])} | (tensors or {})
        return self.build(build, (whole, merged), tensors=tensors, shapes={"use_cache_branch": [1]})

    def _constants(self):
        rotated, group = self.rotated or self.width, self.heads // self.kv_heads
        integers = {"zero": 0, "one": 1, "two": 2, "offset": self.offset}
        integers |= {f"window_{layer}": window for layer, window in enumerate(self.windows)}
        integers |= {"at0": [0], "at1": [1], "at2": [2], "at3": [3], "at12": [1, 2], "end": [2**62]}
        integers |= {"half": [rotated // 2], "rotated": [rotated], "copies": [1, 1, group, 1, 1]}
        integers |= {"into_heads": [0, 0, -1, self.width], "into_rows": [0, 0, -1]}
        integers |= {"all_heads": [0, self.heads, -1, self.width]}
        integers |= {"short_length": self.short_length, "minus_one": [-1], "by_head": [1, self.heads, 1, 1]}
        floats = {"scale": self.width**-0.5, "cap": self.softcap, "open": 0, "shut": np.finfo(self.dtype).min}
        return {name: np.array(value, np.int64) for name, value in integers.items()} | {
            name: np.array(value, self.dtype) for name, value in floats.items()
        }

    def _nodes(self):
        text = """
            ids_shape = Shape(input_ids)  count = Gather(ids_shape, one)
            past_shape = Shape(past_key_0)  before = Gather(past_shape, two)  after = Add(before, count)
            new_places = Range(before, after, one)  key_places = Range(zero, after, one)
            query_places = Unsqueeze(new_places, at1)  distances = Sub(query_places, key_places)
            causal = LessOrEqual(key_places, query_places)
            embedded = Gather(embedding, input_ids)"""
        if self.attention in ("spelled", "masked"):
            text += """
            present = Cast<to = 9>(attention_mask)  unpadded = Unsqueeze(present, at12)
            allowed = And(causal, unpadded)"""
        if self.attention == "grouped":
            text += """
            lengths = ReduceSum<keepdims = 0>(attention_mask, at1)  lasts = Sub(lengths, one)
            last = Cast<to = 6>(lasts)  mask_shape = Shape(attention_mask)  longest = Gather(mask_shape, one)
            total = Cast<to = 6>(longest)"""
        if self.short_length:
            text += f"""{self._positions()}
            is_long = Greater(after, short_length)  jump = Where(is_long, short_length, zero)
            positions = Add(counted, jump)"""
        elif self.rotation != "inside":
            text += self._positions() + " positions = Add(counted, offset)"
        if self.alibi:
            text += " back_places = Neg(distances)" * (self.alibi == "distance")
            text += f"""
            reach = Cast<to = 1>({"key_places" if self.alibi == "key" else "back_places"})
            alibi = Mul(slopes, reach)"""
        if self.rotation == "spelled":
            for name in "cosines", "sines":
                text += f"""
                {name}_once = Gather({name}, positions)
                {name}_twice = Concat<axis = -1>({name}_once, {name}_once)
                {name}_wide = Unsqueeze({name}_twice, at1)"""
        if self.rotation:
            text += " x_0 = Identity(embedded)"
        else:
            text += " placed = Gather(places, positions)  x_0 = Add(embedded, placed)"
        for layer in range(self.layers):
            text += self._layer(layer).replace("#", f"_{layer}")
        if self.tied:
            text += " head = Transpose(embedding)"
        return f"""{text}
            final = RMSNormalization<epsilon = {EPSILON:f}>(x_{self.layers}, gain)
            unbiased = MatMul(final, head)  logits = Add(unbiased, bias)"""

    def _positions(self):
        return {
            "input": " counted = Identity(position_ids)",
            "past": " counted = Expand(new_places, ids_shape)",
            "sum": """
                ones = ReduceSum(attention_mask, at1)  earlier = Sub(ones, count)
                steps = Range(zero, count, one)  counted = Add(earlier, steps)""",
            # As in OPT.
            "cumsum": """
                running = CumSum(attention_mask, one)  kept = Mul(running, attention_mask)
                from_zero = Sub(kept, one)  first = Unsqueeze(before, at0)
                counted = Slice(from_zero, first, end, at1)""",
        }[self.positions]

    def _layer(self, layer):
        """`#` stands for the layer's suffix."""
        attention = self._grouped(layer) if self.attention == "grouped" else self._by_heads(layer)
        return f"""
            normed# = RMSNormalization<epsilon = {EPSILON:f}>(x#, gain#)
            q# = MatMul(normed#, wq#)  k# = MatMul(normed#, wk#)  v# = MatMul(normed#, wv#)
            {attention}
            attended# = MatMul(mixed#, wo#)  y# = Add(x#, attended#)
            again# = RMSNormalization<epsilon = {EPSILON:f}>(y#, gain)
            gate# = MatMul(again#, wg#)  up# = MatMul(again#, wu#)  sigmoid# = Sigmoid(gate#)
            silu# = Mul(gate#, sigmoid#)  gated# = Mul(silu#, up#)  down# = MatMul(gated#, wd#)
            x_{layer + 1} = Add(y#, down#)"""

    def _grouped(self, layer):
        inside = self.rotation == "inside"
        tables = ", cosines, sines" if inside else ', "", ""' * self.sinks
        sinks = ', "", "", sinks' * self.sinks
        return f"""
            mixed#, present_key#, present_value# = com.microsoft.GroupQueryAttention<
                num_heads = {self.heads}, kv_num_heads = {self.kv_heads}, softcap = {self.softcap:f},
                do_rotary = {inside:d}, rotary_interleaved = {self.interleaved:d},
                local_window_size = {self.windows[layer] or -1}
            >(q#, k#, v#, past_key#, past_value#, last, total{tables}{sinks})"""

    def _by_heads(self, layer):
        text = ""
        for x in "qkv":
            text += f" {x}_split# = Reshape({x}#, into_heads)"
            text += f" {x}_heads# = Transpose<perm = [0, 2, 1, 3]>({x}_split#)"
        text += self._turn("q") + self._turn("k")
        seen = "seen#" if self.windows[layer] else "allowed"
        if self.windows[layer]:
            text += " near# = Less(distances, window#)  seen# = And(allowed, near#)"
        if self.attention == "spelled":
            text += self._spelled(layer, seen)
        else:
            causal = self.attention == "causal"
            text += f"""
            heads#, present_key#, present_value# = Attention<
                is_causal = {causal:d}, softcap = {self.softcap:f}
            >(q_turned#, k_turned#, v_heads#, {"" if causal else seen}, past_key#, past_value#)"""
        return f"{text} rows# = Transpose<perm = [0, 2, 1, 3]>(heads#)  mixed# = Reshape(rows#, into_rows)"

    def _spelled(self, layer, seen):
        text = """
            present_key# = Concat<axis = 2>(past_key#, k_turned#)
            present_value# = Concat<axis = 2>(past_value#, v_heads#)"""
        if self.shares_cache and layer > 0:
            text = " present_key# = Identity(present_key_0)  present_value# = Identity(present_value_0)"
        for x in "key", "value":
            if self.heads == self.kv_heads:
                text += f" {x}s# = Identity(present_{x}#)"
            else:
                text += f"""
                {x}_once# = Unsqueeze(present_{x}#, at2)  {x}_copies# = Expand({x}_once#, copies)
                {x}s# = Reshape({x}_copies#, all_heads)"""
        text += """
            columns# = Transpose<perm = [0, 1, 3, 2]>(keys#)  products# = MatMul(q_turned#, columns#)
            scores# = Mul(products#, scale)"""
        if self.softcap:
            text += " small# = Div(scores#, cap)  bent# = Tanh(small#)  capped# = Mul(bent#, cap)"
        scores = "capped#" if self.softcap else "scores#"
        if self.alibi:
            text += f" biased# = Add({scores}, alibi)"
            scores = "biased#"
        text += f" mask# = Where({seen}, open, shut)  masked# = Add({scores}, mask#)"
        if self.sinks:
            text += """
            head_sinks# = Reshape(sinks, by_head)  leading# = Shape<end = 3>(masked#)
            column_shape# = Concat<axis = 0>(leading#, at1)  column# = Expand(head_sinks#, column_shape#)
            wider# = Concat<axis = -1>(masked#, column#)  with_sink# = Softmax(wider#)
            shares# = Slice(with_sink#, at0, minus_one, at3)"""
        else:
            text += " shares# = Softmax(masked#)"
        return f"{text} heads# = MatMul(shares#, values#)"

    def _turn(self, x):
        if not self.rotation:
            return f" {x}_turned# = Identity({x}_heads#)"
        if self.rotation == "operator":
            return f"""
            {x}_turned# = RotaryEmbedding<
                interleaved = {self.interleaved:d}, rotary_embedding_dim = {self.rotated}
            >({x}_heads#, cosines, sines, positions)"""
        source, result = (f"{x}_part#", f"{x}_sum#") if self.rotated else (f"{x}_heads#", f"{x}_turned#")
        text = f"""
            {x}_low# = Slice({source}, at0, half, at3)  {x}_high# = Slice({source}, half, end, at3)
            {x}_minus# = Neg({x}_high#)  {x}_swapped# = Concat<axis = -1>({x}_minus#, {x}_low#)
            {x}_cos# = Mul({source}, cosines_wide)  {x}_sin# = Mul({x}_swapped#, sines_wide)
            {result} = Add({x}_cos#, {x}_sin#)"""
        if self.rotated:
            return f"""
            {source} = Slice({x}_heads#, at0, rotated, at3)  {x}_rest# = Slice({x}_heads#, rotated, end, at3)
            {text}  {x}_turned# = Concat<axis = -1>({result}, {x}_rest#)"""
        return text


# It changes no probability, but mixes the tokens of a step.
UNPAGEABLE = (
    "Add(unbiased, bias)",
    "Sub(plain, largest)  plain = Add(unbiased, bias)  largest = ReduceMax(plain)",
)
OPERATORS = {"attention": "causal", "rotation": "operator"}
GROUPED = {"attention": "grouped", "rotation": "inside"}
DECODERS = {
    "llama": Decoder(),
    "one kv head of 24": Decoder(heads=5, kv_heads=1, width=24, positions="sum"),
    "heads of 10": Decoder(heads=3, kv_heads=3, width=10, positions="past"),
    "heads of 128": Decoder(heads=2, kv_heads=1, width=128, **OPERATORS),
    "groups of 9": Decoder(heads=18, kv_heads=2, width=8, **OPERATORS),
    "partial rotation": Decoder(width=24, rotated=8, tied=True),
    "learned positions": Decoder(kv_heads=4, rotation=None, positions="cumsum", offset=2),
    "window in one layer": Decoder(windows=(5, 0), positions="cumsum"),
    "softcap and windows": Decoder(softcap=2.0, windows=(300, 40)),
    "operators": Decoder(heads=6, kv_heads=3, **OPERATORS),
    "operators with no mask or positions": Decoder(positions="past", softcap=3.0, **OPERATORS),
    "operators interleaved": Decoder(width=10, interleaved=True, **OPERATORS),
    "operators partly interleaved": Decoder(width=24, rotated=12, interleaved=True, **OPERATORS),
    "operators with a mask": Decoder(attention="masked", rotation="operator", rotated=6, windows=(1, 17)),
    "grouped": Decoder(**GROUPED),
    "grouped with options": Decoder(width=32, interleaved=True, windows=(33, 257), softcap=2.0, **GROUPED),
    "grouped with learned positions": Decoder(attention="grouped", rotation=None, kv_heads=1),
}
HALF_DECODERS = {
    "llama in float16": Decoder(dtype="float16", tied=True),
    "operators in float16": Decoder(dtype="float16", **OPERATORS),
    "grouped in float16": Decoder(dtype="float16", **GROUPED),
}
