"""Records a model's layers and attention calls, as a dump that `diff` and `replay` read."""

from checksame.recording.recorder import Recorder, current_recorder, record
from checksame.recording.writer import RecordingWarning

__all__ = ["Recorder", "RecordingWarning", "current_recorder", "record"]
