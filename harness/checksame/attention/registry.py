"""The list of features. A new one is imported and listed here, and no other shared file changes."""

from checksame.attention.feature import Feature
from checksame.attention.formats.ds_mla import DsMla
from checksame.attention.formats.fp8_cache import Fp8Cache
from checksame.attention.formats.fp8_output import Fp8Output
from checksame.attention.formats.fp8_query import Fp8Query
from checksame.attention.formats.nvfp4 import Nvfp4
from checksame.attention.formats.own_format import OwnFormat
from checksame.attention.formats.per_token_head import Fp8PerTokenHead, Int8PerTokenHead
from checksame.attention.formats.v4 import V4
from checksame.attention.masks.causal import Causal
from checksame.attention.masks.chunked import Chunked
from checksame.attention.masks.custom import CustomMask
from checksame.attention.masks.mask_mod import MaskMod
from checksame.attention.masks.spans import Spans
from checksame.attention.masks.top_k import TopK
from checksame.attention.masks.tree import Tree
from checksame.attention.masks.window import Window
from checksame.attention.masks.window_right import WindowRight
from checksame.attention.scores.alibi import Alibi
from checksame.attention.scores.rope import FusedRope
from checksame.attention.scores.sinks import Sinks
from checksame.attention.scores.soft_cap import SoftCap
from checksame.attention.scores.user_score_mod import UserScoreMod

# Score mods apply in this order, and the fuzzer draws in it.
REGISTERED: tuple[type[Feature], ...] = (
    Causal,
    Window,
    SoftCap,
    Sinks,
    FusedRope,
    Fp8Cache,
    Fp8Output,
    WindowRight,
    Chunked,
    Spans,
    Tree,
    CustomMask,
    Alibi,
    MaskMod,
    UserScoreMod,
    TopK,
    Fp8Query,
    DsMla,
    V4,
    Fp8PerTokenHead,
    Int8PerTokenHead,
    OwnFormat,
    Nvfp4,
)

# Those that a case may have or not, as `--options` chooses.
OPTIONAL = tuple(kind for kind in REGISTERED if kind is not Causal and not kind.from_backend)
