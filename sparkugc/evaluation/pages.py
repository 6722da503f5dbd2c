"""What the reports have in common. Each is one HTML page that needs no other file, and runs no script."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from importlib.resources import files
from io import BytesIO
from typing import Any, NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: Any = {
    "text.parse_math": False,  # names are the user's text
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "lines.markersize": 4,
}


class Plot(NamedTuple):
    title: str
    caption: str
    svg: bytes


def render(template: str, filters: Mapping[str, Callable[..., str]], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: files(__package__).joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "base64": lambda data: b64encode(data).decode(), **filters}
    return environment.get_template(template).render(values)


def new_axes(across: str, up: str, height: float = 3.1) -> Axes:
    return Figure(figsize=(6, max(height, 2)), layout="constrained").add_subplot(xlabel=across, ylabel=up)


def as_svg(axes: Axes) -> bytes:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    axes.figure.savefig(image := BytesIO(), format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return image.getvalue()
