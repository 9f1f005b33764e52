"""From a workbook and a codebook to an evaluation and an Excel file, with the real model."""

import shutil

import pandas as pd
import pytest
from project import ROOT, Project
from sklearn import metrics

import batchllm


def test_the_survey_is_coded_evaluated_and_exported(tmp_path):
    left_out = shutil.ignore_patterns("results", "coded.xlsx")
    project = Project(shutil.copytree(ROOT / "examples/survey", tmp_path / "job", ignore=left_out))
    project.run()
    (figures,) = batchllm.evaluate(project.job, "Code")["results"]
    batchllm.export(project.job, tmp_path / "coded.xlsx")
    sheet = pd.read_excel(tmp_path / "coded.xlsx", dtype=str, engine="calamine")
    assert sheet["Respondent"][0] == "0001" and sheet["finish_reason"][12] == "skipped"
    with pytest.raises(batchllm.UnusableError, match="one of the job's inputs"):
        batchllm.export(project.job, project.folder / "codebook.md", format="csv", force=True)
    labelled = sheet.dropna(subset="Code")
    assert figures["accuracy"] > 0.6 and figures["scored"] == len(labelled) == 12
    kappa = metrics.cohen_kappa_score(labelled["Code"], labelled["output"])
    assert figures["kappa"] == pytest.approx(kappa)
