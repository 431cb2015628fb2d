#pragma once

#include <functional>
#include <vector>

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, CAPTURE_UNSUPPORTED = 900 };

using Graph = std::vector<std::function<void()>>;
struct Stream { Graph* recording; };

// Does the work at once, unless the stream is recording a graph.
Status queue(Stream* stream, std::function<void()> work);

template <class T, class U> Status give(T* to, U value) { return *to = value, SUCCESS; }
