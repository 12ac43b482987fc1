"""What the workloads on texts share. transformers and peft are imported where they are used."""
