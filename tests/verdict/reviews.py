"""Reviewing a split with outputs that the test chooses, in place of a network's."""

from onecard.trainer.evaluation import EVALUATION_SEEDS


def reviewed(task, infer, split="val", model=None):
    """Return the review and the metrics."""
    samples, records = task.eval_set(split), []
    review = task.start_review(model, samples)
    for index in range(len(samples)):
        inputs = task.collate([samples.sample(index, EVALUATION_SEEDS)])
        outputs = task.outputs(infer, inputs)
        own = task.score(inputs, outputs)
        records += own
        review.notes += review.observe(inputs, outputs, own)
    return review, task.summarise(model, records)
