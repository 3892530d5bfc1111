"""What must hold of the best model, of patience and of callbacks, whenever the driver ends."""

from rollwright.orchestrator import ports
from rollwright.store.entries import Kind
from simulation.scenario import total_steps


def _best(evaluations):
    scored = [each for each in evaluations if each["reward"] is not None]
    return max(scored, key=lambda each: (each["reward"], -each["step"]), default=None)


def the_best_model_is_kept(run, life):
    if not life.settings.keep_best:
        assert run.disk.best is None
        return
    ledger = life.after
    # The model of the latest evaluation may still be on its way, unless the run has gone on from it.
    is_owed = life.ending == "finished" or (ledger.evaluations and len(ledger.batches) > ledger.evaluations[-1]["step"])
    allowed = [_best(ledger.evaluations)] + ([] if is_owed else [_best(ledger.evaluations[:-1])])
    kept = run.disk.best and (run.disk.best[0].step, run.disk.best[0].reward, run.disk.best[1])
    chain = ledger.weights()
    assert kept in [each and (each["step"], each["reward"], chain[each["step"]]) for each in allowed], (
        "wrong best model"
    )
    evaluated_before = {each["step"] for each in life.before.evaluations}
    saved = [each.what.score.step for each in life.log if isinstance(each.what, ports.BestSaved)]
    run.counts["best model saved by a later learner"] += bool(evaluated_before.intersection(saved))


def a_run_ends_early_exactly_when_it_should(run, life):
    ledger, patience, steps = life.after, life.settings.patience, total_steps(life.settings, run.scenario.data)
    requested = {
        entry["step"] for kind, entry in ledger.entries if kind is Kind.END_REQUEST and entry["steps"] >= steps
    }

    def out_of_patience(step):
        so_far = [each for each in ledger.evaluations if each["step"] <= step]
        if not (patience and (best := _best(so_far)) and so_far[-1]["step"] == step):
            return False
        return len(so_far) - 1 - so_far.index(best) >= patience

    for batch in ledger.batches[len(life.before.batches) :]:
        assert not out_of_patience(batch["step"] - 1), "the run goes on with no patience left"
        assert batch["step"] - 1 not in requested, "the run goes on after a callback has ended it"
    if life.ending == "finished" and life.early:
        last = len(ledger.steps)
        assert last < steps and len(ledger.batches) == last
        assert out_of_patience(last) if life.early.cause == "patience" else last in requested, "patience was left"
        assert life.early.message in "".join(life.notes)
        run.counts["ended by patience" if life.early.cause == "patience" else "ended by a callback"] += 1


def callbacks_see_each_event_once(run, life):
    if not run.scenario.enough:
        return
    names = {Kind.STEP: "step", Kind.EVALUATION: "evaluation"}
    new = life.after.entries[len(life.before.entries) :]
    events = [(names[kind], entry["metrics"]["step"]) for kind, entry in new if kind in names]
    assert life.called == events or (life.ending != "finished" and life.called == events[:-1])


ALL = [the_best_model_is_kept, a_run_ends_early_exactly_when_it_should, callbacks_see_each_event_once]
