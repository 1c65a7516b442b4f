baseline = 0.0


def f(rewards):
    global baseline
    advantages = rewards - baseline
    baseline += 0.3 * (rewards.mean() - baseline)
    return advantages
