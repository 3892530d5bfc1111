"""`rollwright view`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders that were the runs' `out`.")],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The default is 8765, or a free one if that is taken.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained file, and serve nothing.")
    ] = None,
) -> None:
    """Show runs in a browser, live or finished."""
    from rollwright._viewer.viewed_run import open_runs

    viewed = open_runs(runs)
    if html is not None:
        from rollwright._viewer.export import export_html

        held, total = export_html(viewed, html.expanduser())
        print(f"Wrote {html}, with every curve and {held:,} of {total:,} episodes")
        return

    from rollwright._viewer.server import listen

    with listen(viewed, port) as server, suppress(KeyboardInterrupt):
        print(f"The viewer is at {server.address} (Ctrl-C stops it)", file=sys.stderr)
        server.serve_forever()
