"""Takes step, layer and rank out of a path, and guesses a name's place in a layer."""

import re
import unicodedata
from functools import lru_cache

from checksame.dumps.entries import Key
from checksame.errors import ChecksameError

UNNAMED = "tensor"
FIELDS = ("step", "layer", "rank", "name")


def _numbered(words: str, gap: str = r"[_\-=. /]?") -> re.Pattern[str]:
    return re.compile(
        rf"(?<![^\W\d_])(?:{words})(?:_?(?:id|idx|index))?{gap}(\d{{1,9}})(?!\d)", re.IGNORECASE
    )


# In order of preference. msprobe's "forward.0" counts a module's calls, not steps.
_WORDS = {
    "step": [_numbered("steps?|iter|iteration"), _numbered("forward_pass|forward|fwd|pass", r"[_\-= ]?")],
    "layer": [_numbered("layers?|blocks?|blk"), _numbered(r"(?<!\d)h", r"\."), _numbered(r"(?<!\d)l", "")],
    "rank": [_numbered("(?:tp_?)?rank"), _numbered("tp", "")],
}
_RUN_MARKS = re.compile(
    r"(?<![^\W\d_])pid[_\-=]?\d+"
    r"|(?<!\d)20\d\d-?[01]\d-?[0-3]\d[_\-T ]?[0-2]\d[-:_.]?[0-5]\d[-:_.]?[0-5]\d"
    r"(?:[_.]\d{3}(?:\d{3})?)?(?!\d)"
    r"|(?<!\d)1[5-9]\d{8}(?:\.\d+|(?:\d{3}){0,3})(?!\d)",  # Unix time
    re.IGNORECASE,
)
_CUT = "\0"
_GAP = re.compile(r"[_\-. /]*\0[_\-. /\0]*")

_FIRST = r"input_?ids|positions?|seq_lens|tokens|token_ids|embed\w*|wte|wpe|rotary_emb"
# The parts of a transformer layer as they run. A name's role is that of the last one it mentions.
_ROLES = [
    re.compile(rf"(?<![a-z])(?:{words})(?![a-z])")
    for words in (
        r"input_layernorm|ln_?1|attn_norm|attention_norm|norm1",
        r"w?qkv|c_attn|w?q|query|w?k|key|w?v|value|kv|ckv|kpe|cache",
        r"scores?|probs?",
        r"(?<!post_)(?<!post_self_)(?<!c_)(?:attn|attention)"
        r"(?![_.](?:norm|q|k|v|qkv|query|key|value|scores?|probs?)(?![a-z]))|lse",
        r"o_proj|out_proj|(?<=attn.)wo|(?<=attention.)wo",
        r"post_attention_layernorm|post_attn|ln_?2|ffn_norm|norm2",
        r"gate|router|up_proj|fc1|c_fc|w13?|w3",
        r"act|act_fn",
        r"mlp|ffn|moe|down_proj|fc2|w2",
    )
]
ATTENTION, AFTER_ATTENTION = 2, 3  # the first roles that hold attention's scores, and its output
MLP = len(_ROLES) - 1
_BLOCK_STARTS = {3: 1, 8: 6}  # the input of attention, or of the MLP, precedes its parts
_INPUT = re.compile(r"(?<![a-z])(?:in|inp|inputs?|x|args?|kwargs?|before|pre)(?![a-z]|_layernorm|_proj)")
_OUTPUT = re.compile(r"(?<![a-z])(?:o|out|outputs?|y|results?|after)(?![a-z]|_proj)")
_LAST = re.compile(r"logits|lm_head|next_token|sampled|output_ids")
_LOGITS = re.compile(r"(?<!router_)logits|lm_head|embed_out|(?:^|[./])(?:head|proj_out)(?:\.0)?$|^output$")
_OPERANDS = {
    "qk": r"w?qkv(_proj)?|query_key_value|c_attn",
    "q": r"w?q|query|q_(b_)?(proj|norm|nope|lin)",
    "k": r"w?k|key|k_(proj|norm|lin)|kv_b_proj",
}
_TOKEN_IDS = re.compile(
    r"(?:^|[./_])(?:(?:input|output|token|sampled|generated)_?ids?|(?:next|sampled|new)_tokens?)$|(?:^|[./])tokens?$"
)


def key_of(path: str, outer: Key | None = None) -> Key:
    """Parse a path into its step, layer, name and rank.

    For a path inside a file, `outer` is the file's key. Fields that it already has are not looked for again.
    """
    text = _RUN_MARKS.sub(_CUT, unicodedata.normalize("NFC", path))
    numbers: dict[str, int | None] = {}
    for field, patterns in _WORDS.items():
        numbers[field] = getattr(outer, field, None)
        if numbers[field] is None and (match := next(filter(None, (p.search(text) for p in patterns)), None)):
            numbers[field] = int(match[1])
            if field != "layer" or text[match.start(1) - 1] != ".":  # a module path is kept whole
                text = text[: match.start()] + _CUT + text[match.end() :]
    name = _GAP.sub(lambda gap: _separator(gap, len(text)), text)
    if outer is not None and outer.name != UNNAMED:
        name = f"{outer.name}.{name}" if name else outer.name
    return Key(numbers["step"], numbers["layer"], name or UNNAMED, numbers["rank"])


def _separator(gap: re.Match[str], length: int) -> str:
    if gap.start() == 0 or gap.end() == length:
        return ""
    return "/" if "/" in gap[0] else gap[0].replace(_CUT, "")[:1]


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A template such as "L{layer}_t{step}_{name}.pt", or a regular expression with groups of those names."""
    text = pattern
    if "(?P<" not in pattern:
        pieces = {f"{{{field}}}": rf"(?P<{field}>\d{{1,9}})" for field in FIELDS}
        pieces |= {"{name}": "(?P<name>.+?)", "*": "[^/]*?"}
        parts = re.split(r"(\{\w*\}|\*)", pattern)
        if unknown := [part for part in parts[1::2] if part not in pieces]:
            raise ChecksameError(f"--pattern has the field {unknown[0]}; it knows {', '.join(FIELDS)}")
        text = "".join(pieces.get(part) or re.escape(part) for part in parts)
    try:
        compiled = re.compile(rf"(?:.*/)??(?:{text})(?:\.\w+)?")
    except re.error as error:
        raise ChecksameError(f"--pattern {pattern!r} is not valid: {error.msg}") from error
    if not compiled.groupindex.keys() & set(FIELDS):
        raise ChecksameError(f"--pattern {pattern!r} has none of the fields {', '.join(FIELDS)}")
    return compiled


def key_by_pattern(path: str, patterns: list[re.Pattern[str]]) -> Key | None:
    """Parse a path with the first pattern that matches its file name or all of it, or return None.

    Fields that the pattern lacks come from the folder names.
    """
    folder, _, file = path.rpartition("/")
    for pattern in patterns:
        if match := pattern.fullmatch(file) or pattern.fullmatch(path):
            found = {field: text for field, text in match.groupdict().items() if text and field in FIELDS}
            outer = key_of(folder if match.string is file else "")
            name = found.pop("name", UNNAMED)
            if not all(text.isdecimal() for text in found.values()):
                raise ChecksameError(f"--pattern takes {found} from {path}, but these must be numbers")
            numbers: dict = {field: int(text) for field, text in found.items()}
            return outer._replace(name=name if outer.name == UNNAMED else f"{outer.name}/{name}", **numbers)
    return None


@lru_cache(maxsize=4096)
def natural(text: str) -> tuple:
    """Sorts numbers as numbers."""
    parts = re.split(r"(\d{1,18})", text)
    return tuple(int(part) if at % 2 else part for at, part in enumerate(parts))


@lru_cache(maxsize=4096)
def role(name: str) -> tuple[int, int]:
    """Sorts a layer's inputs before its parts, those in their usual order, and its output last."""
    name = name.lower()
    direction = 0 if _INPUT.search(name) else 2 if _OUTPUT.search(name) else 1
    mentions = [(match.start(), part) for part, words in enumerate(_ROLES) for match in words.finditer(name)]
    if _LAST.search(name):
        return len(_ROLES) + 1, direction
    if direction == 0 and not mentions:
        return -1, 0
    if mentions:
        part = max(mentions)[1]
        whole_block = direction == 0 and not re.search("proj|fc2", name)
        return (_BLOCK_STARTS.get(part, part) if whole_block else part), direction
    return len(_ROLES), direction


@lru_cache(maxsize=4096)
def opens_step(name: str) -> bool:
    """For a tensor outside the layers: whether it comes before them."""
    name = name.lower()
    if _LAST.search(name):
        return False
    return bool(re.search(rf"(?<![a-z])(?:{_FIRST})(?![a-z])", name)) or (
        role(name)[0] < 0 and not has_digit(name)
    )


def has_role(name: str) -> bool:
    """Return whether the name says which part of a layer it is."""
    return role(name)[0] != len(_ROLES)


def has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))


def is_input(name: str) -> bool:
    """Whether a tensor of this name goes into attention, or into whatever it is named after."""
    part, direction = role(re.sub(r"\bx\b", "", name))  # x sorts first, but is too vague to make a claim on
    return direction == 0 or (part == 1 and direction == 1 and "proj" not in name)


def is_projection(name: str) -> bool:
    """Return whether this is the path of a module that makes q, k or v, such as T5's `SelfAttention.v`."""
    return bool(re.search(r"\.\d+\..*\.(?:w?(?:q|k|v|qkv)|query|key|value|query_key_value|c_attn)$", name))


def stack_of(key: Key) -> str:
    """Return "encoder" or the like for a tensor in layers that are not the decoder's, and otherwise ""."""
    path, number, _ = key.name.partition(f".{key.layer}")
    match = number and re.search(r"encoder|vision|visual|audio", path)
    return match[0] if match else ""


@lru_cache(maxsize=4096)
def is_cross_attention(name: str) -> bool:
    return bool(
        re.search(r"encoder_attn(?!_layer)|encdecattention|cross_?att(?:n|ention)(?!_layer)", name.lower())
    )


@lru_cache(maxsize=4096)
def is_from_encoder(name: str) -> bool:
    """Return whether this depends on an encoder alone, as the keys and values of cross-attention do too."""
    if is_cross_attention(name):
        return last_word(name).removesuffix("_proj") in ("k", "v", "key", "value")
    return bool(re.search(r"(?:^|[./])encoder(?!_attn)", name))


@lru_cache(maxsize=4096)
def is_norm(name: str) -> bool:
    return bool(re.search(r"norm|^ln", last_word(name.removesuffix(".0"))))


@lru_cache(maxsize=4096)
def is_token_ids(name: str) -> bool:
    return bool(_TOKEN_IDS.search(name.lower()))


@lru_cache(maxsize=4096)
def is_lse(name: str) -> bool:
    return bool(re.search(r"(?<![a-z])(?:lse|logsumexp)(?![a-z])", name.lower()))


def is_attention_weights(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether this is a later result of an attention module, as [batch, heads, queries, keys]."""
    return len(shape) == 4 and bool(re.search(r"(?:attn|attention)(?:\.self)?\.[1-9]$", name.lower()))


@lru_cache(maxsize=4096)
def is_logits(name: str) -> bool:
    return bool(_LOGITS.search(name.lower()))


@lru_cache(maxsize=4096)
def attention_operand(name: str) -> str:
    """Return "q", "k" or "qk" for a tensor that holds queries, keys or both, and otherwise ""."""
    word = last_word(name.removesuffix(".0"))
    return next((operand for operand, words in _OPERANDS.items() if re.fullmatch(words, word)), "")


@lru_cache(maxsize=4096)
def is_attention_result(name: str) -> bool:
    """Return whether this is computed from the softmax: its weights, its output, or their projection."""
    return ATTENTION <= role(name)[0] <= 4 and not attention_operand(name)


@lru_cache(maxsize=4096)
def is_router_logits(name: str) -> bool:
    return bool(
        re.search(
            r"(?:^|[./_])(?:gate|router|gating)(?:[._](?:logits|output|out|0|layer|classifier))?$", name
        )
    )


@lru_cache(maxsize=4096)
def is_of_router(name: str) -> bool:
    return bool(re.search(r"gate|rout|top_?k|expert|moe", name.lower()))


@lru_cache(maxsize=4096)
def is_inside_experts(name: str) -> bool:
    return bool(re.search(r"(?<!shared_)experts\.(?:(?:expert_)?\d+(?:\.|$)|act)", name)) and not re.search(
        r"experts\.0$", name
    )


def is_after_experts(name: str) -> bool:
    return not is_inside_experts(name) and ("experts" in name or role(name)[0] >= MLP)


@lru_cache(maxsize=4096)
def last_word(name: str) -> str:
    return re.split(r"[./]", name)[-1].lower()
