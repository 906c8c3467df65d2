stillvox_test(node_test SOURCES node_test.cc LIBRARIES stillvox_node)
