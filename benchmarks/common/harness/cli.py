"""A benchmark script's command line."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from common.harness.benchmark import Benchmark
from common.harness.definition import Options
from common.harness.execution import end_with_parent, other_workers, unfinished, work
from common.harness.jobs import Job, matches, plan
from common.harness.options import parse
from common.harness.pages import for_terminal, page
from common.harness.results import Results, result_path
from common.harness.storage import read_records


def main(benchmark: Benchmark, argv: Sequence[str] | None = None) -> Results:
    """Run what the flags ask for, then print the summary, and write the tables and the figures."""
    argv = sys.argv[1:] if argv is None else argv
    options = parse(benchmark, argv)
    end_with_parent()
    try:
        if options.report:
            return _report(benchmark, _stored_results(benchmark, options), options)
        if options.dry_run:
            with tempfile.TemporaryDirectory() as folder:
                options.out = Path(folder)
                return _run(benchmark, options, argv)
        return _run(benchmark, options, argv)
    except (ValueError, OSError) as error:
        raise SystemExit(f"{benchmark.name}: {error}") from error
    except KeyboardInterrupt:
        print("\nInterrupted. The same command continues from the last checkpoints.", file=sys.stderr)
        raise SystemExit(130) from None


def _run(benchmark: Benchmark, options: Options, argv: Sequence[str]) -> Results:
    if options.rank == 0:
        reason = "" if options.scale_was_given else ", the default on this device (see --scale)"
        print(f"{benchmark.title}\nDevice {options.device}, scale {options.scale}{reason}", file=sys.stderr)
    jobs = plan(benchmark, list(benchmark.cells(options)), options)
    if options.list:
        print(*dict.fromkeys(job.label for job in jobs), sep="\n")
        return Results(benchmark, options.scale, options.out, [])

    file = result_path(options.out, benchmark.name, options.scale)
    remaining = len(unfinished(jobs, file))
    if options.rank == 0:
        print(f"Runs: {len(jobs)}, finished: {len(jobs) - remaining}, workers: {options.workers}", file=sys.stderr)
    starts_workers = options.rank == 0 and not options.under_torchrun
    with other_workers(min(options.workers, remaining) - 1 if starts_workers else 0, benchmark, argv, options):
        work(benchmark, jobs, file, options)

    wanted = {job.id for job in jobs}
    results = Results(benchmark, options.scale, options.out, [r for r in read_records(file) if r["id"] in wanted])
    if options.rank == 0 or options.dry_run:
        if results.records and not options.dry_run:
            _report(benchmark, results, options)
        _require_finished(unfinished(jobs, file))
        print("Every configuration took a step." if options.dry_run else f"Results: {file}")
    return results


def _require_finished(missing: Sequence[Job]) -> None:
    if missing:
        labels = "".join(f"\n  {label}" for label in dict.fromkeys(job.label for job in missing))
        raise SystemExit(f"These failed, with the errors above. The same command tries them again.{labels}")


def _stored_results(benchmark: Benchmark, options: Options) -> Results:
    stored = {results.scale: results for results in Results.load_all(benchmark, options.out)}
    scale = options.scale if options.scale_was_given or not stored else list(stored)[-1]
    if scale not in stored:
        raise ValueError(f"{options.out} holds no results at the {scale} scale. Check --out, or run without --report.")
    rows = [row for row in stored[scale].rows if matches(row.label, options.only)]
    if not rows:
        raise ValueError(f"--only {' '.join(options.only)} matches none of the results in {options.out}.")
    wanted = {(row.cell, variant) for row in rows for variant in (row.variant, row.baseline)}
    records = [record for record in stored[scale].records if (record["cell"], record["variant"]) in wanted]
    return Results(benchmark, scale, options.out, records)


def _report(benchmark: Benchmark, results: Results, options: Options) -> Results:
    if options.rank == 0:
        from common.harness.plots import plot  # matplotlib is slow to import, and workers never need it

        print(f"{for_terminal(benchmark, results)}\n", flush=True)
        print(f"Plot: {(benchmark.plot or plot)(results)}")
        if benchmark.figures is not None:
            benchmark.figures(results)
        tables = results.figure().with_suffix(".md")
        tables.write_text(page(benchmark, [results], results.folder), encoding="utf-8")
        print(f"All the tables: {tables}")
    return results
