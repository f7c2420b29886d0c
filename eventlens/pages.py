"""Self-contained HTML pages. Every value is escaped, except the figures, which escape their own text."""

from pathlib import Path
from typing import Any

import jinja2

from eventlens import files


def write(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eventlens"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    files.write_text(path, environment.get_template(template).render(values))
