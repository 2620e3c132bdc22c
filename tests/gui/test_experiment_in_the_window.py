"""From an experiment's folder to one table and its plot, with several kinds of object."""

import pandas as pd
import pytest
from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QFileDialog

from affseg.pipelines.models import ModelWord
from affseg.pipelines.sample_experiment import write_sample_experiment
from affseg.simulation import translocation
