"""After `set_state_dict`, an optimizer raises for a parameter that was frozen until the save. Run: python FILE"""

import paddle

layer = paddle.nn.Linear(2, 2)
saved, loaded = (paddle.optimizer.Momentum(0.1, parameters=layer.parameters()) for _ in range(2))
layer.weight.trainable = False
layer(paddle.ones([2])).sum().backward()
with paddle.utils.unique_name.guard():
    saved.step()
loaded.set_state_dict(saved.state_dict())
layer.weight.trainable = True
layer(paddle.ones([2])).sum().backward()
saved.step()
# As in a new process, the optimizer's tensors are numbered from 0 again.
with paddle.utils.unique_name.guard():
    loaded.step()
