from toy import Toy

from trainmatrix_kit.planting import fired, replace


def _scale(factor):
    @replace(Toy, "reduce")
    def _(original, self, gradients):
        fired()
        return {name: value * factor for name, value in original(self, gradients).items()}


def large():
    _scale(1.05)


def harmless():
    _scale(1.0)


def idle():
    pass


def loud():
    _scale(None)


def forgets_on_resize():
    @replace(Toy, "load")
    def _(original, self, folder):
        if self.cell.devices > 1:
            return original(self, folder)
        fired()
        return {**original(self, folder), "moments": {}}
