"""The tutorial of docs/experiments.md, click by click. For its test and its picture."""

from pathlib import Path
from typing import Any
from unittest import mock

from qtpy.QtCore import QPoint, Qt, QTimer
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog, QMenu, QPushButton, QTabWidget, QWidget
from robot import Robot

from affseg.gui.controls.widgets import ComboBox
from affseg.gui.images.grouping import GroupingDialog
from affseg.gui.kinds import KindDialog


class Biologist:
    """Counts `gestures`: each click, each typed word, and each answer to a file dialog."""

    def __init__(self, robot: Robot) -> None:
        self.robot, self.gestures = robot, 0

    def click(self, button: QWidget) -> None:
        page = self.robot.ui.pages.currentIndex()
        self.robot.click(button)
        self.gestures += 1 + (page != self.robot.ui.pages.currentIndex())

    def pick(self, choice: ComboBox, title: str) -> None:
        self.robot.pick(choice, title)
        self.gestures += 2

    def open_tab(self, tabs: QTabWidget, index: int) -> None:
        QTest.mouseClick(tabs.tabBar(), Qt.MouseButton.LeftButton, pos=tabs.tabBar().tabRect(index).center())
        self.gestures += 1

    def type(self, field: QWidget, text: str) -> None:
        QTest.keyClicks(field, text)
        self.gestures += 2

    def choose(self, button: QPushButton, start: str) -> None:
        """Click a button that has a menu, and the entry that starts so."""
        menu: QMenu = button.menu()

        def click_entry() -> None:
            entry = next(action for action in menu.actions() if action.text().startswith(start))
            QTest.mouseClick(menu, Qt.MouseButton.LeftButton, pos=menu.actionGeometry(entry).center())

        menu.aboutToShow.connect(later := lambda: QTimer.singleShot(0, click_entry))
        QTest.mouseClick(button, Qt.MouseButton.LeftButton, pos=QPoint(8, 8))
        self.robot.wait_until(lambda: not menu.isVisible())
        menu.aboutToShow.disconnect(later)
        self.gestures += 2

    def dialog(self, kind: type) -> Any:
        self.robot.wait_until(lambda: any(dialog.isVisible() for dialog in self.robot.ui.findChildren(kind)))
        return next(dialog for dialog in self.robot.ui.findChildren(kind) if dialog.isVisible())

    def open_experiment(self, folder: Path) -> GroupingDialog:
        with mock.patch.object(QFileDialog, "getExistingDirectory", return_value=str(folder)):
            self.choose(self.robot.ui.pictures.opener, "Experiment")
        self.gestures += 1
        return self.dialog(GroupingDialog)

    def segment_all(self) -> None:
        self.click(self.robot.ui.results.all)
        session = self.robot.ui.session
        self.robot.wait_until(lambda: not session.segmenting_blocker and session.objects.result_here)

    def measure_all(self) -> Any:
        self.click(self.robot.ui.results.measure.measure_all)
        self.wait_for_table()
        return self.robot.ui.results.measure.experiment

    def wait_for_table(self) -> None:
        session = self.robot.ui.session
        self.robot.wait_until(lambda: not (session.objects.is_busy or session.experiment.job.is_running))

    def save(self, button: QWidget, path: Path) -> None:
        with mock.patch.object(QFileDialog, "getSaveFileName", return_value=(str(path), "")):
            self.click(button)
        self.gestures += 1
        session = self.robot.ui.session
        self.robot.wait_until(lambda: not (session.experiment.save_job.is_running or session.segmenting_blocker))


def follow_tutorial(user: Biologist, folder: Path, table: Path) -> None:
    robot = user.robot
    user.click(user.open_experiment(folder).add)

    user.pick(robot.panel.kind, "Add a kind of object...")
    kinds = user.dialog(KindDialog)
    user.type(kinds.current.name, "cells")
    user.click(kinds.current.ticks[0])
    user.type(kinds.new.name, "nuclei")
    user.click(kinds.new.ticks[1])
    user.click(kinds.ok)
    user.segment_all()

    user.pick(robot.panel.kind, "cells")
    user.segment_all()

    dock = user.measure_all()
    user.choose(dock.relations.inside, "nuclei")
    user.wait_for_table()
    user.open_tab(dock.tabs, 1)
    user.pick(dock.column, "nuclei over outside intensity, GFP")
    user.save(dock.save, table)
