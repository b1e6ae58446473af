// Hot C code that calls back into Go, where the collector walks the stack and a panic crosses the C frames.
package main

// unsigned work(unsigned rounds, int rare);
import "C"

import (
	"fmt"
	"os"
	"runtime"
)

//export visit
func visit(round C.unsigned) {
	runtime.GC()
	if round == 3000 {
		panic("enough")
	}
}

func main() {
	fmt.Println(C.work(3000000, 0))
	if len(os.Args) > 1 {
		defer func() { fmt.Println(recover()) }()
		C.work(5000, 1)
	}
}
