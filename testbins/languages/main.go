// Panics, grows its stack and collects garbage.
package main

import (
	"fmt"
	"os"
	"runtime"
)

func descend(depth int, cells []int) int {
	if depth == 0 {
		runtime.GC()
		return cells[len(os.Args)]
	}
	return descend(depth-1, make([]int, 2)) + 1
}

func main() {
	defer func() { fmt.Println(recover()) }()
	fmt.Println(descend(10000*len(os.Args), nil))
}
