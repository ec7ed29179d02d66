"""Running servers whose allocations keep being broken, for repair to mend."""

import contextlib
import itertools
import threading

from keystoneauth1 import exceptions

from lab.trials import stage

COUNT = 6
PAUSE = 4
MOST_TURNS = 300


class Bystanders:
    def __init__(self, lab):
        self._stage = stage.Stage(lab)
        built = self._stage.built(self._stage.boot(COUNT), COUNT)
        self.rightful = {s['id']: self._stage.held_by(s['id']) for s in built}
        self.breakages = 0

    def held(self):
        return {
            server: self._stage.held_by(server) for server in self.rightful
        }

    @contextlib.contextmanager
    def being_broken(self):
        over = threading.Event()
        turns = zip(range(MOST_TURNS), itertools.cycle(self.rightful))

        def keep_breaking():
            for number, server in turns:
                if over.wait(PAUSE):
                    return
                # The faults strike placement's database too.
                with contextlib.suppress(exceptions.ClientException):
                    self._break(server, doubled=number % 4 < 2)

        thread = threading.Thread(target=keep_breaking, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _break(self, server, doubled):
        if self._stage.held_by(server) != self.rightful[server]:
            return
        path = f'/allocations/{server}'
        if doubled:
            held = self._stage.placement.get(path, microversion='1.28').json()
            ((own, allocation),) = held['allocations'].items()
            other = min(self._stage.providers().keys() - {own})
            held['allocations'][other] = {'resources': allocation['resources']}
            self._stage.placement.put(path, json=held, microversion='1.28')
        else:
            self._stage.placement.delete(path)
        self.breakages += 1
