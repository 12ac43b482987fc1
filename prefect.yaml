# When and where the pipeline runs. docs/reference/operations.md explains it.
# `python -m flows.serve` deploys this on one host, and `prefect deploy --all` on your own server.
name: dplib

# A run works in the folder in which its worker was started, which has to be a checkout.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: scheduled
    entrypoint: flows/pipeline.py:pipeline
    work_pool: {name: cpu, job_variables: {working_dir: .}}
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}    # runs never overlap
    parameters:
      limit: 2                    # stages at once
      gpu: dplib-stage/gpu        # null runs every stage in the cpu pool
      remote: null                # a DVC remote, for workers that share no cache. It gets private data
      patience: 120               # seconds to wait for a GPU worker that is offline or silent

  - name: gpu
    entrypoint: flows/worker.py:one_stage
    work_pool: {name: gpu, job_variables: {working_dir: .}}
