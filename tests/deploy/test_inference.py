import numpy as np
import torch

from ismt import Predictor
from ismt.deploy.inference import detect_batches, plan_batches


def test_lanes_find_what_one_thread_does_and_leave_a_training_model_as_it_was(run, data, two_threads):
    predictor = Predictor(run, 0.05, "cpu")
    model, records = predictor.model.train(), [{"file_name": file} for file in data.spare[:24]]

    def found():
        batches = detect_batches(model, predictor.trained.cfg, records, plan_batches(records, 3))
        return np.concatenate([seen.per_teacher[0] for batch in batches for seen in batch.values()])

    in_two = found()
    torch.set_num_threads(1)
    np.testing.assert_array_equal(in_two, found())
    assert len(in_two) and model.backbone.training
