"""With `use_multi_tensor`, a step raises once a parameter that was frozen has a gradient. Run: python FILE"""

import paddle

layer = paddle.nn.Linear(2, 2)
optimizer = paddle.optimizer.Momentum(0.1, parameters=layer.parameters(), use_multi_tensor=True)
for trainable in (False, True):
    layer.bias.trainable = trainable
    layer(paddle.ones([2])).sum().backward()
    optimizer.step()
