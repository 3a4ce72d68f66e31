"""Running a plan. `run.execute` is the way in; `executor` says what it asks of the place where cells run."""
