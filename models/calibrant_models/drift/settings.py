"""How sensitive the monitor is, and how much it remembers."""

from pydantic import Field

from calibrant_models.settings import Section


class MonitorSettings(Section):
    window: int = Field(1000, ge=50, le=100_000)  # labels of each variable
    labels_per_false_alarm: int = Field(100_000, ge=100)  # labelled reports, for the whole bundle
    score_window: int = Field(500, ge=50, le=100_000)  # records
    score_shift: float = Field(0.4, gt=0, le=1)  # alert when scores move by this Kolmogorov–Smirnov distance
    action_shift: float = Field(0.25, gt=0, le=1)  # alert when an action's share changes by this much
    rejected_share: float = Field(0.1, gt=0, le=1)  # or when unscored records, or dead letters, rise by this share
    retention_days: float = Field(90, gt=0)
    max_reports: int = Field(5_000_000, ge=100)

    @property
    def check_every(self) -> int:
        """In labels: how often an alert may clear, and ECE is recorded."""
        return self.window // 10
