"""Reports what a Qt program shows, and where, to the file that `AFFSEG_SCREEN` names. It only looks.

Python imports this at its start if the folder is on `PYTHONPATH`, so the program is run by its own command.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

timers = []


def visible_items():
    from qtpy.QtWidgets import QAbstractButton, QApplication, QLabel, QMenu, QMenuBar, QTabBar

    def item(kind, text, widget, point, enabled):
        place = widget.mapToGlobal(point)
        # A scroll area may hide a widget that Qt calls visible.
        is_reachable = enabled and widget.visibleRegion().contains(point)
        return {"kind": kind, "text": text.replace("&", ""), "x": place.x(), "y": place.y(), "reachable": is_reachable}

    for widget in QApplication.allWidgets():
        if not widget.isVisible():
            continue
        if isinstance(widget, QMenu | QMenuBar):
            for action in widget.actions():
                yield item("menu", action.text(), widget, widget.actionGeometry(action).center(), action.isEnabled())
        elif isinstance(widget, QTabBar):
            for index in range(widget.count()):
                yield item("tab", widget.tabText(index), widget, widget.tabRect(index).center(), True)
        elif isinstance(widget, QAbstractButton | QLabel):
            kind = "label" if isinstance(widget, QLabel) else "button"
            yield item(kind, widget.text(), widget, widget.rect().center(), widget.isEnabled())


def report():
    path = Path(os.environ["AFFSEG_SCREEN"])
    scratch = path.with_suffix(".new")
    scratch.write_text(json.dumps({"time": time.time(), "items": list(visible_items())}))
    scratch.replace(path)


def start_reporting():
    while not ((widgets := sys.modules.get("qtpy.QtWidgets")) and hasattr(widgets, "QApplication")):
        time.sleep(0.2)
    while not (application := widgets.QApplication.instance()) or application.startingUp():
        time.sleep(0.2)
    from qtpy.QtCore import QMetaObject, Qt, QTimer

    timer = QTimer(interval=150)
    timer.moveToThread(application.thread())
    timer.timeout.connect(report, Qt.ConnectionType.DirectConnection)
    QMetaObject.invokeMethod(timer, "start", Qt.ConnectionType.QueuedConnection)
    timers.append(timer)


threading.Thread(target=start_reporting, daemon=True).start()
