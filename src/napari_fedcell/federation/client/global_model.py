"""A lab's copy of the global model."""

from collections.abc import Callable

from napari_fedcell.federation.client.trainer import ClientTrainer
from napari_fedcell.federation.protocol.codec import create_broadcast_codec
from napari_fedcell.federation.protocol.messages import RoundMessage, Scores
from napari_fedcell.federation.protocol.plan import FederationPlan
from napari_fedcell.models.model import Model
from napari_fedcell.training.model_selection import BestModelTracker
from napari_fedcell.utils.progress import ProgressCallback


class StaleRoundError(Exception):
    """The server has advanced past the round or plan that the client is working on."""


class GlobalModelCache:
    """Holds the latest global model with its local scores, and the best-scoring one of any trained round."""

    def __init__(self, trainer: ClientTrainer, download_model: Callable[[ProgressCallback], Model]) -> None:
        self._trainer = trainer
        self._download_model = download_model
        self.best_model_tracker = BestModelTracker[Model]()
        self.model: Model | None = None
        self.round_number = 0
        self.scores: Scores = {}

    def synchronise_model(
        self, digest: str, round_number: int, progress: ProgressCallback, rebuilt_model: Model | None = None
    ) -> Model:
        """Get and evaluate the model with `digest`. Raise `StaleRoundError` if the server has a newer one."""
        if self.model is None or self.model.digest != digest:
            model = rebuilt_model
            if model is None or model.digest != digest:
                model = self._download_model(progress)
            if model.digest != digest:
                raise StaleRoundError
            self.scores = self._trainer.get_scores(model, progress)
            self.model = model
            if round_number and self.scores:
                primary_score = next(iter(self.scores.values()))
                self.best_model_tracker.add_candidate(model, primary_score)
        self.round_number = round_number
        return self.model

    def rebuild_model(self, message: RoundMessage, plan: FederationPlan) -> Model | None:
        """Apply the step in `message` to the cached model, if that is its parent, to avoid a download."""
        config = message.config
        if self.model is None or config.info is None or config.parent != self.model.digest:
            return None
        weights = self.model.weights
        step = create_broadcast_codec(plan, weights).decode_update(message.update_bytes)
        return Model(config.info, step.apply_to_weights(weights)).validate_weights("The server's model")
