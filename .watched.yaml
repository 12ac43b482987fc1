# The data sets and the modules that need a stage to watch them. `plan` writes this.
watched: []
modules: {}
