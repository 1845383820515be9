"""Adding a global model to the lab's store. Only the user can make it the default."""

import logging
from functools import partial
from pathlib import Path

from napari_fedcell.errors import Cancelled, FedcellError
from napari_fedcell.federation.client.connection import ServerConnection
from napari_fedcell.federation.client.dataset_trainer import DatasetTrainer, load_dataset_trainer
from napari_fedcell.federation.client.options import ClientOptions, ClientResult
from napari_fedcell.federation.client.private_trainer import load_private_trainer
from napari_fedcell.federation.client.state import Membership
from napari_fedcell.federation.protocol.messages import PlanOffer, Scores
from napari_fedcell.models.built_in import BUILT_IN_MODELS
from napari_fedcell.models.checkpoint import back_up_existing_model, check_model_output
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import add_model, get_default_model_name, load_model
from napari_fedcell.tasks.lab_model import LabModelSelection
from napari_fedcell.training.candidates import Candidate
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.text import format_primary_score, sanitise_text

INITIAL_MODEL_NAME = "global-round-0"
logger = logging.getLogger(__name__)


def download_global_model(invite: str | None = None, progress: ProgressCallback = ignore_progress) -> Model:
    """Download the global model that the server serves as its best.

    This enrols the lab if necessary, and sends nothing about its images.
    """
    with ServerConnection(Membership.load_or_create(invite)) as connection:
        return _download_best_model(connection, connection.fetch_offer(), progress)


def pull_global_model(
    invite: str, options: ClientOptions | None, progress: ProgressCallback, output_path: Path | None = None
) -> ClientResult:
    """Download and store the global model, and select the lab's own on `options.data` if those load."""
    if output_path:
        check_model_output(output_path)
    with ServerConnection(Membership.load_or_create(invite)) as connection:
        offer = connection.fetch_offer()
        model = _download_best_model(connection, offer, progress)
        if output_path:
            back_up_existing_model(output_path, model)
            model.write_file(output_path)
        trainer = None
        loading_error = ""
        if options:
            try:
                load_trainer = load_private_trainer if offer.plan.privacy else load_dataset_trainer
                trainer = load_trainer(options, model.info, progress)
            except FedcellError as error:
                loading_error = str(error)
        scores = trainer.evaluate_model(model, progress) if trainer else {}
        result = deliver_model(model, scores, trainer, connection, offer, offer.round, progress)
    return result.model_copy(update={"problem": loading_error})


def deliver_model(
    model: Model,
    scores: Scores,
    trainer: DatasetTrainer | None,
    connection: ServerConnection,
    offer: PlanOffer,
    round_count: int,
    progress: ProgressCallback,
) -> ClientResult:
    """Store the global `model`, and only then select the lab's own, so that an interruption loses nothing."""
    name = _store_model(model, sanitise_text(model.info.name), trainer, scores)
    spec = offer.plan.task_spec
    result = ClientResult(
        text=f"The global model is now in this lab's models as '{name}'.",
        model=name,
        is_for_cells=model.info.is_for_cells,
    )
    if scores and not result.is_for_cells:
        score = scores[spec.metric_names[0]]
        result = _append_text(result, f"On the held-out images, its {spec.score_title} is {score:.3f}.")
    if not (result.is_for_cells or (trainer and offer.plan.tuning)):
        return result
    if trainer is None:
        return _append_text(
            result, f"It was not scored here; the default is still '{get_default_model_name()}'."
        )
    load_start_model = partial(_load_start_model, model, connection, offer, progress)
    try:
        selection = trainer.select_model(model, offer.plan, round_count, load_start_model, progress)
        return _store_selection(selection, trainer, name, result)
    except (Cancelled, FedcellError, OSError) as error:
        cause = f"The choice of the lab's own model was not finished. {error}".strip()
        return _append_text(result, f"{cause} Get global model, or 'fedcell pull --data', repeats it.")


def store_best_model(model: Model, trainer: DatasetTrainer, progress: ProgressCallback) -> str:
    """Store a previous round's model that outscored the final one locally. Return a message for the user."""
    scores = trainer.evaluate_model(model, progress)
    name = _store_model(model, sanitise_text(model.info.name), trainer, scores)
    score = format_primary_score(scores, 3)
    return f"An earlier round scored best here, with {score}, and is kept as '{name}'."


def _download_best_model(connection: ServerConnection, offer: PlanOffer, progress: ProgressCallback) -> Model:
    connection.enrol_client()
    model = connection.download_model(progress, version="best")
    name = sanitise_text(model.info.name) if offer.round else INITIAL_MODEL_NAME
    return Model(model.info.model_copy(update={"name": name}), model.weights)


def _load_start_model(
    global_model: Model, connection: ServerConnection, offer: PlanOffer, progress: ProgressCallback
) -> Model | None:
    """The model of round 0. None if it is not built in and the server does not provide it."""
    for built_in in BUILT_IN_MODELS.values():
        if offer.plan.compute_digest(built_in.digest) == offer.plan_digest:
            return load_model(built_in.path)
    try:
        weights = connection.download_model(progress, version="start").weights
        local_steps = tuple(step for step in global_model.info.lineage if step.kind != "federated")
        model = Model(global_model.info.model_copy(update={"lineage": local_steps}), weights)
        model.validate_weights("The starting model")
    except FedcellError as error:
        logger.warning("Training alone is not compared: %s", error)
        return None
    return model if offer.plan.compute_digest(model.digest) == offer.plan_digest else None


def _store_selection(
    selection: LabModelSelection, trainer: DatasetTrainer, global_name: str, result: ClientResult
) -> ClientResult:
    """Store the winner if it is new, and return `result` with its name and the report."""
    from napari_fedcell.federation.client.joining_report import write_joining_report

    name = global_name
    if selection.winner == Candidate.DEFAULT:
        sentence = f"Your default, '{get_default_model_name()}', is the best choice for this lab."
    elif selection.winner == Candidate.GLOBAL:
        sentence = "It is the choice for this lab."
    else:
        scores = selection.evaluations.average_scores(selection.winner)
        name = _store_model(selection.model, f"{global_name}-own", trainer, scores)
        sentence = f"The choice for this lab is '{selection.winner}', stored as '{name}'."
    report = None
    if len(selection.evaluations.by_candidate) > 1:
        report = write_joining_report(selection)
    else:
        sentence += " It was not scored here: no labelled cells are new to the global model."
    changes = {"model": name, "report": report, "is_worse": selection.winner == Candidate.DEFAULT}
    return _append_text(result.model_copy(update=changes), sentence)


def _append_text(result: ClientResult, sentence: str) -> ClientResult:
    return result.model_copy(update={"text": f"{result.text} {sentence}"})


def _store_model(
    model: Model, name: str, trainer: DatasetTrainer | None, scores: Scores | dict[str, float]
) -> str:
    if trainer is None:
        return add_model(model, name)
    info = trainer.adapt_model_info(model.info)
    if name == INITIAL_MODEL_NAME:  # it has not trained on local data
        info.learned = ()
    if info.lineage and scores:
        info.lineage = (*info.lineage[:-1], info.lineage[-1].model_copy(update={"scores": dict(scores)}))
    return add_model(Model(info, model.weights), name)
