# The data sets whose files DVC cannot watch by itself. The `plan` stage writes this.
watched: []
