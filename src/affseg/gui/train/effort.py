"""The one choice of how large a network to train."""

from affseg.gui.context import Context
from affseg.gui.controls.widgets import ComboBox
from affseg.settings.choices import FIELDS

EFFORT = "network.effort"


class EffortChoice(ComboBox):
    """Follows the device and the time limit, until the user picks another effort than the one that suits them."""

    def __init__(self, context: Context) -> None:
        super().__init__(str(FIELDS[EFFORT].description), {name: name for name in ("quick", "standard", "thorough")})
        self._context = context
        self.activated.connect(self._picked)
        context.changed.connect(self._update)
        context.session.settings.changed.connect(self._update)

    def _picked(self) -> None:
        session = self._context.session
        others = {key: value for key, value in session.settings.choices.items() if key != EFFORT}
        self._context.choose(others if self.value == session.checks.default_effort else others | {EFFORT: self.value})

    def _update(self) -> None:
        session = self._context.session
        self.value = (
            session.model.trained.network.effort
            if session.model.trained
            else session.settings.choices.get(EFFORT, session.checks.default_effort)
        )
        fixed = (
            "The effort sets the size of the network, which is fixed once it trains. See Project > Start training over."
        )
        self.block(fixed if session.model.trained or session.training.is_running else None)
