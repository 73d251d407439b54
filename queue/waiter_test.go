package queue

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
)

func TestWaiterFitsItsSizeClass(t *testing.T) {
	assert.LessOrEqual(t, unsafe.Sizeof(waiter{}), uintptr(144))
}
