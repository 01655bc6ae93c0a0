"""Pickles the function and arguments of `spawn` for ranks that have not run the caller's code.

pickling     the picklers, which extend cloudpickle's, and the loader
modules      decides which modules are pickled by value
functions    functions by value: globals, closures, annotations and lazy imports
classes      what cloudpickle's classes by value lack, and the objects of `typing`
cycles       completes a class before the global instances that its methods use
definitions  identifies the functions and classes by value in results and in `multiprocessing` workers
"""
