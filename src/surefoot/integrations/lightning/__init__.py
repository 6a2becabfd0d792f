"""Lightning's `Trainer` with a guarded step. docs/drop-ins.md says what it changes."""

from surefoot.errors import require

require("lightning", "lightning", "The Lightning drop-in")

from surefoot.integrations.lightning.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
