"""The report's section on written texts."""

from collections.abc import Iterator
from typing import ClassVar

from dplib.report.blocks import Block, Heading, Text, example, truncation_table, with_code
from dplib.report.results import ExperimentResult
from dplib.report.workload import WorkloadReport
from dplib.workloads.generation.config import CausalModel
from dplib.workloads.generation.results import METRICS, GenerationScores

Texts = ExperimentResult[GenerationScores]


class GenerationReport(WorkloadReport[GenerationScores]):
    """A tuned language model beside the same model untuned."""

    METRICS, SCORES = METRICS, GenerationScores
    BASELINES: ClassVar = {"untuned": "Untuned model"}
    FREE_BASELINES = BASELINES

    def summary(self, result: Texts) -> str:
        model, untuned = (result.scores.methods[name] for name in ("model", "untuned"))
        return ", ".join(
            f"{metric.label} {metric.format(model[metric.key].value)} "
            f"(untuned {metric.format(untuned[metric.key].value)})"
            for metric in METRICS.main
        )

    def section(self, result: Texts) -> Iterator[Block]:
        scores, model = result.scores, CausalModel.model_validate(result.run.config["model"])
        how = f"with adapters of rank {model.lora.rank}" if model.lora else "in full"
        fresh = "a small GPT-2 over bytes, from random weights"
        yield Heading("Written text")
        yield Text(
            f"The model is {f'{model.pretrained}, tuned {how}' if model.pretrained else fresh}."
        )
        yield self.methods_table(scores.methods, METRICS.main)
        decoded = f"with {scores.beams} beams" if scores.beams > 1 else "decoded greedily"
        yield Text(
            f"NLL is in nats for each token of the target, over {scores.records:,} of "
            f"{scores.held_out.records:,} held-out records. BLEU and ROUGE-L run from 0 to 100, "
            f"over {scores.inputs:,} of {scores.held_out.inputs:,} distinct inputs, each against "
            f"all its references, {decoded}.",
            "reading",
        )
        limits = {"inputs": model.max_input_tokens, "targets": model.max_target_tokens}
        yield truncation_table(scores.truncation, limits)
        for each in scores.examples:
            written = {"This model": each.model, "Untuned": each.untuned}
            yield example({"Input": each.input, **written, "A reference": each.reference})
        if not scores.examples:
            hint = (
                "The report shows no private record. To see what a private model writes, list some "
                "made-up inputs under `evaluation.examples`."
            )
            yield Text(with_code(hint), "reading")
