"""From a recipe, facts about the inputs and measured speeds to a list of stages. It touches no model, file or clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from slimcut.errors import SlimcutError
from slimcut.pruning.budget import Budget
from slimcut.pruning.request import Request
from slimcut.result import DryRun, PlannedStage
from slimcut.training.schedule import Schedule
from slimcut.units import format_count, format_duration
from slimcut.workflow.clock import Clock, Demand, Estimates, Facts
from slimcut.workflow.runner import Stage, Step
from slimcut.workflow.settings import Recipe
from slimcut.workflow.speeds import AUTO_LIMIT, Speeds
from slimcut.workflow.stages.cut import Cut
from slimcut.workflow.stages.export import Export
from slimcut.workflow.stages.finetune import Finetune
from slimcut.workflow.stages.measure import Baseline
from slimcut.workflow.stages.rounds import Rounds, expected_rounds
from slimcut.workflow.stages.save import Save
from slimcut.workflow.stages.search import PLAIN_TRIALS, TUNED_TRIALS, Search
from slimcut.workflow.stages.sweep import Compare, Level, ScoreChannels, level_request
from slimcut.workflow.stages.train import SPARSE, Slim, Sparsify
from slimcut.workflow.start import choose_start

_CUTS_SHARE, _LEAST_CALIBRATION = 0.3, 128  # of the whole time; images
_VIEWS_SHARE, _MOST_VIEWS = 0.75, 6  # of the whole time, at the pace of a float32 training step
_TRIM_IMAGES = 384  # once the time is used up
_LASTING, _MANY_IMAGES = 0.3, 5000
_INT8_SHARE, _INT8_MARGIN = 0.06, 0.01  # of the whole time
_GENTLE_STEPS = 2000
_SETTLING = 200  # steps; a narrow start leaves the head wide


@dataclass(frozen=True)
class Needs:
    """What has to be tried and timed before a command can be planned."""

    cuts: Sequence[Request] = ()
    exports: bool = False
    schedule: Schedule | None = None
    may_narrow: bool = False


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Stage]
    clock: Clock
    calibration: int  # images for each cut
    notes: Sequence[str] = ()  # on what was left out, and why

    def outline(self, elapsed: float) -> DryRun:
        """The time that each stage should take, after so many seconds of start-up."""
        planned = [PlannedStage("start-up and checks", elapsed, None)]
        committed = elapsed + sum(stage.overhead for stage in self.stages)
        for stage in self.stages:
            epochs = None
            if demand := stage.demand:
                seconds = self.clock.allot(demand, committed)
                epochs = demand.repeats * self.clock.epochs(demand.schedule, seconds and seconds / demand.repeats)
            committed += (training := (epochs or 0) * self.clock.epoch)
            planned.append(PlannedStage(stage.name, stage.overhead + training, epochs))
        return DryRun(planned, committed, list(self.notes))


def needs_of(command: str, recipe: Recipe, trained: bool) -> Needs:
    """Also refuses a command that cannot be planned."""
    return _COMMANDS[command][0](recipe, trained)


def make_plan(command: str, recipe: Recipe, facts: Facts, speeds: Speeds) -> Plan:
    """Without --time, the recipe's epochs run, but for an hour at most."""
    (_, planner, limited), estimates = _COMMANDS[command], Estimates(recipe, facts, speeds)
    plan = planner(estimates, Clock(recipe.seconds, estimates.epoch))
    if limited and recipe.time == "auto" and plan.outline(speeds.elapsed).seconds > AUTO_LIMIT:
        plan = planner(estimates, Clock(AUTO_LIMIT, estimates.epoch))
    *earlier, final, end = plan.stages
    return replace(plan, stages=[*earlier, replace(final, last=True) if isinstance(final, Step) else final, end])


def _training_needs(schedule: Schedule, recipe: Recipe) -> Needs:
    if not recipe.trains(schedule):
        raise SlimcutError("With no time or no epochs there is nothing to train.")
    return Needs(schedule=schedule)


def _sweep_needs(recipe: Recipe, trained: bool) -> Needs:
    if not trained and not (recipe.sweep.train and recipe.trains(recipe.train)):
        raise SlimcutError(
            "A sweep needs a trained model. Give --weights or --pretrained, or run `slimcut train` first."
        )
    ends = [level_request(recipe, recipe.sweep.levels[end]) for end in (0, -1)]
    return Needs(ends, True, recipe.train if recipe.seconds or recipe.sweep.train else None)


def _run_needs(recipe: Recipe, _trained: bool) -> Needs:
    """Another precision or runtime is an aim by itself."""
    cuts = [] if not recipe.prune.cuts and recipe.deploy.converts else _cuts(recipe)
    trains = recipe.trains(recipe.train) or recipe.trains(recipe.finetune)
    return Needs(cuts, True, recipe.train if trains else None, trains)


def _cuts(recipe: Recipe) -> list[Request]:
    if not recipe.prune.cuts:
        raise SlimcutError(
            "Say how small the model must be, as in --max-size 3MB, --max-latency 50% or --max-drop 1.0. "
            "To change only its precision, use `slimcut run --precision int8` or `slimcut export`."
        )
    return [recipe.prune.request()]


def _prune_needs(recipe: Recipe, _trained: bool) -> Needs:
    if recipe.prune.rounds:
        raise SlimcutError("`slimcut prune` makes one cut. Use `slimcut run` for rounds.")
    return Needs(_cuts(recipe))


def _calibration(estimates: Estimates, clock: Clock, cuts: int) -> int:
    """On a short clock, fewer images, unless the user has said how many."""
    usual = estimates.facts.calibration
    if not clock.limit or not estimates.calibrating or estimates.recipe.prune.calibration is not None:
        return usual
    affordable = _CUTS_SHARE * (clock.limit - estimates.speeds.elapsed) / (cuts * estimates.calibrating)
    return min(usual, max(int(affordable), _LEAST_CALIBRATION))


def _views(estimates: Estimates, clock: Clock, images: int) -> int:
    """Training soon learns a few images by heart. Least squares on more views of them gains more in that time."""
    if not clock.limit or not estimates.refitting or not estimates.facts.taught_alone:
        return 1
    affordable = _VIEWS_SHARE * (clock.limit - estimates.speeds.elapsed) / (images * estimates.refitting)
    return max(1, min(_MOST_VIEWS, int(affordable))) if images == estimates.facts.training else 1


def _first_cut(estimates: Estimates, calibration: int) -> Cut:
    request = estimates.recipe.prune.request(**{"budget": estimates.budget} if estimates.budget else {})
    cut = Cut(name="cut 1", key="cut_1", file="round1-cut", request=request, calibration=calibration)
    return replace(cut, overhead=estimates.cut(calibration))


def _finetune(estimates: Estimates, needed: bool) -> Finetune:
    demand = Demand(estimates.recipe.finetune, needed=needed)
    return Finetune(name="fine-tune 1", key="finetune_1", file="round1-tuned", demand=demand, overhead=estimates.stage)


def _sparsify(estimates: Estimates, share: float) -> Sparsify:
    demand = Demand(estimates.recipe.train, share, needed=True)
    return Sparsify(name="sparse training", key=SPARSE, file="sparse", demand=demand, overhead=estimates.stage)


def _run(estimates: Estimates, clock: Clock) -> Plan:
    recipe, facts, speeds = estimates.recipe, estimates.facts, estimates.speeds
    prune, whole = recipe.prune, speeds.trial.whole
    budget, narrowing = estimates.budget, speeds.narrow[0] / whole.params if speeds.narrow else 1
    load = budget.load(whole) * narrowing if budget else None
    rounds = max(1, expected_rounds(prune, load))
    cut = _first_cut(estimates, _calibration(estimates, clock, PLAIN_TRIALS + TUNED_TRIALS if prune.points else rounds))
    fits = bool(budget) and budget.load(whole) <= 1 and not prune.points
    notes = [f"In {recipe.deploy.precision} the model is within {budget.describe()}, so no channel has to go."] * fits
    fits = fits or not prune.cuts
    if speeds.narrow:
        notes.append(
            f"An epoch at full width takes {format_duration(speeds.epoch)}, too long for this run, so training starts "
            f"from a narrower network of {format_count(speeds.narrow[0])} parameters."
        )
    stages: list[Stage] = [Baseline(overhead=estimates.baseline if facts.trained else speeds.trial.export)]
    if recipe.shrinks or (fits and recipe.trains(recipe.train) and not facts.trained):
        start, demand = choose_start(recipe, facts.trained, speeds), Demand(_one_cycle(recipe), needed=True)
        goal = None if fits or start.at_budget else cut.request
        stages.append(Slim(demand=demand, overhead=estimates.stage, request=goal, macs_weight=start.macs_weight))
    elif fits and facts.new_head and recipe.trains(recipe.finetune):
        stages.append(_finetune(estimates, False))
    elif not fits:
        if recipe.trains(recipe.train) and _too_short_to_sparsify(recipe, facts, clock):
            notes.append("So short a sparse training would only harm a trained model, so fine-tuning gets the time.")
        elif recipe.trains(recipe.train):
            stages.append(_ahead_of(cut, estimates, load))
            if not facts.trained and not speeds.narrow:  # it knows nothing yet, so `before` is taken after that
                stages = [stages[-1], Baseline(overhead=estimates.baseline, sparsified=True)]
        views = _views(estimates, clock, cut.calibration) if rounds == 1 and not prune.points else 1
        overhead = cut.overhead + (views - 1) * estimates.refitting * cut.calibration
        first = replace(cut, lasting=_lasting(estimates, clock), views=views, overhead=overhead)
        stages += _cutting(first, estimates, budget, rounds)
    trim = replace(cut, name="trim 1", key="trim_1", kind="trim", file=None, lowers=recipe.deploy.precision != "fp32")
    if recipe.seconds and prune.calibration is None:
        trim = replace(trim, calibration=min(cut.calibration, _TRIM_IMAGES))
    overhead = estimates.export + estimates.closing
    export = Export(overhead=overhead, settings=prune, budget=budget, trim=trim, limit=recipe.seconds)
    plan = Plan([*stages, export], clock, cut.calibration, notes)
    return _distilling(plan, export, estimates) if recipe.seconds and recipe.deploy.precision == "int8" else plan


def _distilling(plan: Plan, export: Export, estimates: Estimates) -> Plan:
    """The export gets whatever time is left. Stages that train leave it a share."""
    limit, trains = export.limit or 0, any(stage.demand for stage in plan.stages)
    seconds = _INT8_SHARE * limit if trains else max(0, limit - plan.outline(estimates.speeds.elapsed).seconds)
    after = estimates.after_distilling + _INT8_MARGIN * limit
    export = replace(
        export, name=f"distil in int8, {export.name}", overhead=export.overhead + seconds, after_distilling=after
    )
    return replace(plan, stages=[*plan.stages[:-1], export])


def _lasting(estimates: Estimates, clock: Clock) -> float:
    """An epoch or more on many images mends most of what a cut of channels breaks."""
    recipe, left = estimates.recipe, clock.limit and clock.limit - estimates.speeds.elapsed
    tunes = recipe.trains(recipe.finetune) and clock.epochs(recipe.finetune, left) >= 1
    return _LASTING if tunes and estimates.facts.training >= _MANY_IMAGES else 1


def _ahead_of(cut: Cut, estimates: Estimates, load: float | None) -> Sparsify:
    recipe, by_gamma = estimates.recipe, cut.request.methods(has_data=True)[0] == "gamma"
    droppable = estimates.facts.trained and recipe.prune.threshold is None
    shares = 0.3 if recipe.prune.points else recipe.prune.request().shares()
    return replace(
        _sparsify(estimates, recipe.time_share if recipe.finetune.epochs else 1),
        sparsity=1 - load**-0.5 if load else shares if isinstance(shares, float) else 0.5,  # costs go by width squared
        needs_sparsity=by_gamma or recipe.train.l1 != "auto",
        droppable=droppable,
        trial=cut if by_gamma and droppable else None,
    )


def _cutting(cut: Cut, estimates: Estimates, budget: Budget, rounds: int) -> list[Stage]:
    recipe = estimates.recipe
    finetune = _finetune(estimates, not estimates.facts.trained) if recipe.trains(recipe.finetune) else None
    if recipe.prune.points:
        judged = replace(cut, overhead=cut.overhead + estimates.export - estimates.baseline)
        return [Search.of(recipe.prune, budget, judged, finetune)]
    if recipe.prune.rounds:
        return [Rounds.of(recipe.prune, budget, cut, finetune, rounds)]
    return [cut, finetune] if finetune else [cut]


def _one_cycle(recipe: Recipe) -> Schedule:
    """It has the epochs of both stages that it stands for."""
    train, finetune = recipe.train, recipe.finetune
    return replace(
        train,
        epochs=train.epochs + finetune.epochs,
        max_epochs=train.most_epochs(True) + (finetune.most_epochs(True) if finetune.epochs else 0),
        l1=0.0,
        optimizer="muon" if train.optimizer == "auto" else train.optimizer,  # ahead of a separate cut, SGD does better
        settling=train.settling or _SETTLING,
    )


def _too_short_to_sparsify(recipe: Recipe, facts: Facts, clock: Clock) -> bool:
    """A penalty strong enough to work in a few epochs or steps undoes more of a trained model than it prepares."""
    train, optional = recipe.train, facts.trained and recipe.prune.threshold is None and SPARSE not in facts.begun
    if not optional or train.l1 != "auto" or not recipe.finetune.epochs:
        return False
    epochs = clock.epochs(train, clock.limit and clock.limit * recipe.time_share)
    if recipe.prune.criterion == "gamma":  # the only one that depends on it
        return epochs < min(3, train.epochs)
    asked = train.epochs == train.max_epochs  # as --epochs sets them
    return epochs < max(train.epochs, 0 if asked else _GENTLE_STEPS * train.batch_size / facts.training)


def _sweep(estimates: Estimates, clock: Clock) -> Plan:
    recipe, levels = estimates.recipe, estimates.recipe.sweep.levels
    calibration, tunes = _calibration(estimates, clock, len(levels)), bool(recipe.seconds and recipe.finetune.epochs)
    cut, sparse = _first_cut(estimates, calibration), recipe.sweep.train and recipe.trains(recipe.train)
    stages: list[Stage] = [_sparsify(estimates, recipe.time_share if tunes else 1)] if sparse else []
    stages += [Baseline(overhead=estimates.baseline, sparsified=sparse), ScoreChannels(cut=cut)]
    for number, level in enumerate(levels):
        finetune = replace(_finetune(estimates, False), demand=Demand(recipe.finetune, 1 / (len(levels) - number)))
        request = level_request(recipe, level)
        stages.append(Level.of(level, replace(cut, request=request), finetune if tunes else None, estimates.export))
    return Plan([*stages, Compare(overhead=estimates.closing, unit=recipe.sweep.unit)], clock, calibration)


def _prune(estimates: Estimates, clock: Clock) -> Plan:
    prune, budget, cut = estimates.recipe.prune, estimates.budget, _first_cut(estimates, estimates.facts.calibration)
    stage = Search.of(prune, budget, cut, None) if prune.points else replace(cut, name="cut", key="cut", file=None)
    return _saved(stage, estimates, clock, Save(cuts=True, budget=budget, points=prune.points))


def _train(estimates: Estimates, clock: Clock) -> Plan:
    return _saved(replace(_sparsify(estimates, 1), file=None), estimates, clock, Save())


def _tune(estimates: Estimates, clock: Clock) -> Plan:
    finetune = replace(_finetune(estimates, True), name="fine-tune", key="finetune", file=None, skippable=False)
    return _saved(finetune, estimates, clock, Save())


def _saved(stage: Stage, estimates: Estimates, clock: Clock, save: Save) -> Plan:
    return Plan(
        [stage, replace(save, overhead=estimates.closing + estimates.stage)], clock, estimates.facts.calibration
    )


# What each needs measured, how it is planned, and whether it stops after an hour unless it is given a time.
_COMMANDS: dict[str, tuple[Callable[[Recipe, bool], Needs], Callable[[Estimates, Clock], Plan], bool]] = {
    **dict.fromkeys(("run", "demo"), (_run_needs, _run, True)),
    "sweep": (_sweep_needs, _sweep, False),
    "prune": (_prune_needs, _prune, False),
    "train": (lambda recipe, _: _training_needs(recipe.train, recipe), _train, True),
    "finetune": (lambda recipe, _: _training_needs(recipe.finetune, recipe), _tune, True),
}
