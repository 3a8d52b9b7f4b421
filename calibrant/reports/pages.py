"""Self-contained HTML pages. Every value is escaped, and a page may load nothing from elsewhere."""

import shlex

import jinja2

from calibrant.reports import numbers, plots, words
from calibrant_models.evaluation.evaluate import Evaluation
from calibrant_models.training.update import Update

PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("calibrant.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
PAGES.filters |= {
    "figure": numbers.figure,
    "percent": numbers.percent,
    "number": numbers.count,
    "moment": numbers.moment,
}
PAGES.filters["shell"] = lambda path: shlex.quote(str(path.absolute()))
PAGES.globals |= {"plots": plots, "words": words}


def evaluation_page(evaluation: Evaluation) -> str:
    return PAGES.get_template("evaluation.html").render(e=evaluation)


def update_page(update: Update) -> str:
    return PAGES.get_template("update.html").render(e=update.evaluation(), u=update, judged=update.judged_answers())
