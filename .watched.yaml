# What DVC cannot watch by itself. The `plan` stage writes this.
watched: ['_calendar']
