"""How many labels `model.labelling` takes, and whether its promise and its shares hold.

python benchmarks/labelling.py FOLDER [--model NAME] [--encoder NAME] [--seeds 5]
python benchmarks/labelling.py --simulate [--runs 1000]

FOLDER holds clinc.csv. All its rows are the unlabelled file, and its labels stand in for a person.
`--simulate` needs no data and no weights.
"""

import argparse
import functools
import itertools
import sys
import time
import warnings
from pathlib import Path

import harness
import numpy as np
from fitting import MAX_ERROR, read_splits
from questions import SETS

import outlines_mlx
from outlines_mlx.calibration.certifying import Split, certify, with_report
from outlines_mlx.calibration.guarantees import Promise
from outlines_mlx.calibration.truths import Row
from outlines_mlx.fitting.reading import Reader
from outlines_mlx.fitting.student import Student
from outlines_mlx.questions import Choice

TESTS = Path(__file__).parents[1] / "tests"
BATCH, CHOSEN, RANDOM, CHECKS = 50, 240, 300, 4


def read_each_text_once():
    """All seeds read the same texts, so their features are kept from one to the next."""
    kept, read = {}, Reader.read

    def remembering(reader, rows):
        if new := [each for each in rows if each.text not in kept]:
            states = read(reader, new)
            kept.update({it.text: {f: states[f][n] for f in states} for n, it in enumerate(new)})
        return {f: np.array([kept[each.text][f] for each in rows]) for f in reader.everything}

    Reader.read = remembering


def student_of(labelling, rows, truths):
    taught = {row: truths[row] for row in rows}
    return Student(labelling._pool, taught, labelling._fit_familiarity)


def accuracy(student, rows, truths):
    return np.mean(
        [it == truths[row] for row, it in zip(rows, student.answers(rows)[0], strict=True)]
    )


def accepted(student, calibration, rows, truths):
    """The share of these rows that is accepted, and the share that is accepted and wrong."""
    split = Split([], student.rows({row: truths[row] for row in rows}), (), 0)
    report = with_report(calibration, split.scaled(student.parts)).report
    wrong = sum(each.accepted for each in report.mistakes)
    return report.accepted, wrong / report.count


def as_fit(labelling, count, truths):
    """What `fit` makes of so many random rows, from the same features."""
    pool, promise = labelling._pool, labelling._promise
    held_out = max(count // 3, min(count // 2, 5 * promise.rows_needed))
    student = student_of(labelling, pool.candidates[: count - held_out], truths)
    sample = pool.sample[:held_out]
    rows = student.rows({row: truths[row] for row in sample})
    fitting = [Row(each.row, [each]) for each in student.held_out["clinc"]]
    split = Split(fitting, rows, set(sample), count)
    return student, certify("decision", student.parts, split, promise, {}, {})


def measure(model, folder, encoder, seeds):
    texts, labels = (
        [*itertools.chain(*column)] for column in zip(*read_splits(folder, "clinc"), strict=True)
    )
    questions = {"clinc": Choice(SETS["clinc"][0], sorted(set(labels)))}
    truths, by_check, heads, firsts = [{"clinc": each} for each in labels], {}, [], []
    read_each_text_once()
    for seed in range(seeds):
        labelling = model.labelling(
            texts, questions, max_error=MAX_ERROR, encoder=encoder, seed=seed
        )
        ledger, pool, forecasts, certified = labelling._ledger, labelling._pool, [], []
        # No head learns from these rows, and no check that is measured reaches them.
        unseen = pool.sample[ledger.upcoming[CHECKS - 1].sample :]
        while len(ledger.taught) < CHOSEN:
            made = len(ledger.made)
            rows = labelling.next(min(BATCH, labelling._to_next_check))
            labelling.add({row: truths[row] for row in rows})
            count = len(labelling.labels)
            if not certified and (outlook := labelling.outlook):
                forecasts.append(count + outlook.labels)
            if made < len(ledger.made) <= CHECKS:
                best = labelling._best()
                certified += [count] if best else []
                ours = accepted(*best, unseen, truths) if best else (0, 0)
                theirs = accepted(*as_fit(labelling, count, truths), unseen, truths)
                by_check.setdefault(made, []).append([count, *ours, *theirs])
        drawn = pool.candidates[:CHOSEN], pool.candidates[:RANDOM]
        students = (
            student_of(labelling, it, truths) for it in (list(ledger.taught)[:CHOSEN], *drawn)
        )
        heads.append([accuracy(each, pool.sample, truths) for each in students])
        firsts.append(certified[0] if certified else None)
        print(f"Seed {seed}: certified at {firsts[-1]}, foretold {forecasts}", flush=True)

    harness.print_header(f"{CHOSEN} chosen", f"{CHOSEN} random", f"{RANDOM} random")
    harness.print_row(*(f"{each:.1%}" for each in np.mean(heads, axis=0)))
    figures = "seeds certified", "accepted", "of them wrong"
    harness.print_header("labels", *figures, *(f"fit: {each}" for each in figures))
    for rows in map(np.array, by_check.values()):
        cells = [f"{rows[:, 0].mean():.0f}"]
        for share, wrong in rows[:, 1:3].T, rows[:, 3:].T:
            error = f"{wrong.sum() / share.sum():.1%}" if share.any() else "-"
            cells += [np.count_nonzero(share), f"{share.mean():.0%}", error]
        harness.print_row(*cells)


def time_a_batch(model):
    """Among 10,000 rows, with 77 labels of which 300 rows have taught, and the 135M's features."""
    rng, labels = np.random.default_rng(0), [f"label {n}" for n in range(77)]
    kinds, centres = rng.integers(77, size=10_000), rng.normal(size=(77, 576))

    def made_up(reader, rows):
        own = centres[[int(each.text.split()[-1]) for each in rows]]
        return {it: (own + 6 * rng.normal(size=own.shape)).astype("f2") for it in reader.everything}

    Reader.read = made_up
    texts = [f"row {row} of {kind}" for row, kind in enumerate(kinds)]
    labelling = model.labelling(texts, {"it": Choice("Which?", labels)})
    labelling.add({row: labels[kinds[row]] for row in labelling._pool.teaching[:300]})
    started = time.process_time()
    labelling.next(400)
    print(f"The next batch among 10,000 rows: {time.process_time() - started:.1f} s\n")


def whole_labelling(model, pools, seed):
    """Errors come near the limit. Whoever labels skips, undoes, and stops when it looks good."""
    rng, world = np.random.default_rng(seed), pools.World((0.6, 0.37, 0.03), 4.0, 0.13)
    vectors, truths = world.draw(rng, 1200)
    text_of = np.where(rng.random(1200) < 0.2, rng.integers(5, size=1200), np.arange(1200))
    labelling = pools.labelling_of(model, world, vectors, text_of)
    truths = np.array(truths)[text_of]
    while not labelling.accepted and (rows := labelling.next(100)):
        labelling.add({row: truths[row] for row in rows})
        labelling.skip(labelling.undo())
    new, right = world.draw(rng, 20_000)
    values, is_accepted = pools.answered(labelling.decider(), new)
    error = np.mean((values != right)[is_accepted]) if is_accepted.any() else 0
    shares = labelling.shares()["it"].items()
    covered = np.mean([it.low <= np.mean(truths == value) <= it.high for value, it in shares])
    return is_accepted.any(), error > MAX_ERROR, covered


def simulate(runs):
    sys.path += [str(TESTS / each) for each in ("", "calibration", "fitting")]
    import pools
    import sequential
    import tiny

    rng, promise = np.random.default_rng(0), Promise(MAX_ERROR, 0.95)
    harness.print_header("tests", "runs", "false promises")
    for name, every, count in ("planned", None, runs), ("plain, every 50 rows", 50, runs // 5):
        broken = np.mean([sequential.is_false_promise(rng, promise, every) for _ in range(count)])
        harness.print_row(name, count, f"{broken:.1%}")

    harness.print_header("model", "covers", "width", "of labels alone", "covers in a job")
    for name, model in sequential.MODELS.items():
        trial = functools.partial(sequential.share_trial, rng, model)
        covers, width, alone = np.mean([trial() for _ in range(runs)], axis=0)
        of_job = np.mean([trial(is_job=True)[0] for _ in range(runs)])
        harness.print_row(name, *(f"{each:.1%}" for each in (covers, width, alone, of_job)))

    model = tiny.model(num_hidden_layers=5)
    found = [whole_labelling(model, pools, seed) for seed in range(runs // 25)]
    harness.print_header("whole labellings", "certified", "false promises", "shares cover")
    harness.print_row(len(found), *(f"{each:.1%}" for each in np.mean(found, axis=0)))
    time_a_batch(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("folder", type=Path, nargs="?")
    either("--simulate", action="store_true")
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--encoder")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--runs", type=int, default=1000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # That nothing is accepted is one of the results.
    if args.simulate:
        simulate(args.runs)
    else:
        measure(outlines_mlx.load(args.model), args.folder, args.encoder, args.seeds)


if __name__ == "__main__":
    main()
