"""The long-lived process that imports a framework once and forks each cell's ranks.

guard               outlives everything, and ends it all when the host goes away
└─ server           has imported the framework, and forks a supervisor for each cell
   └─ supervisor    keeps one cell's ranks in step, and ends whatever they leave behind
      └─ ranks      pytest, or the suite's command
"""
