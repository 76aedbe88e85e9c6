import tempfile
from pathlib import Path

import click

from pbtwist.runtime import process
from testbed.year.run import Plan, Sample, grown, live, thirds


@click.command()
@click.option("--days", default=Plan.days, show_default=True)
@click.option("--retention", default=Plan.retention, show_default=True, help="In days.")
@click.option("--senders", default=Plan.senders, show_default=True)
@click.option("--turns-a-day", default=Plan.turns_a_day, show_default=True, help="How often each sender reports.")
@click.option("--measure-every", default=Plan.measure_every, show_default=True, help="In days.")
@click.option("--seed", default=Plan.seed, show_default=True)
def main(**options: int) -> None:
    """Simulate a year. It fails if an answer is wrong, or if anything grows once the retention has been reached."""
    process.tune()
    plan, samples, faults = Plan(**options), [], []
    if plan.days - plan.retention < 3 * plan.measure_every:
        raise click.UsageError("--days must leave time for three measurements after the retention")
    click.echo("".join(f"{name:>12}" for name in Sample._fields))
    with tempfile.TemporaryDirectory() as folder:
        for sample, wrong in live(plan, Path(folder)):
            click.echo("".join(f"{value:>12.{1 if isinstance(value, float) else 0}f}" for value in sample))
            samples.append(sample)
            faults += [f"on day {sample.day}, {each}" for each in wrong]
    for title, means in zip(
        ("first third", "last third"), zip(*thirds(samples, plan).values(), strict=True), strict=True
    ):
        click.echo(f"{title:>12}" + "".join(f"{value:>12.1f}" for value in means))
    faults += grown(samples, plan)
    if faults:
        raise click.ClickException("\n".join(faults))
    click.echo("Every answer was right, and nothing grew.")


if __name__ == "__main__":
    main()
