"""One folder for each workload. Only `dplib.registry` names them."""
