"""Auto-coding thresholds, as a policy file."""

from pathlib import Path

import tomli_w

from calibrant_models.errors import UserError
from calibrant_models.evaluation.evaluate import Evaluation
from calibrant_models.files import write_atomically
from calibrant_models.policy import WRITTEN


def check_replaceable_policy(path: Path) -> None:
    if path.is_file() and not path.read_bytes().startswith(WRITTEN.encode()):
        raise UserError(f"{path} exists, and evaluate did not write it. Choose another name, or remove it.")


def write_policy_file(path: Path, evaluation: Evaluation) -> list[str]:
    """Gives the variables that are left out, as no threshold reaches the goal."""
    goal, variables = f"{100 * evaluation.goals.precision:g}%", evaluation.variables
    if not (rules := evaluation.auto_coding_policy().model_dump(exclude_none=True)):
        points = (point for v in variables.values() for side in v.auto_coding.values() for point in side.curve)
        raise UserError(
            f"No threshold of any variable reaches {goal} precision with 95% confidence, so {path} is "
            f"{'left as it was' if path.exists() else 'not written'}. The most that these labels support is "
            f"{max(point.precision_low for point in points):.1%}. Lower --precision, or label more reports."
        )
    heading = f"{WRITTEN} for {goal} precision. It holds only for bundle {evaluation.bundle}.\n\n"
    write_atomically(path, (heading + tomli_w.dumps(rules)).encode())
    return [name for name in variables if name not in rules]
