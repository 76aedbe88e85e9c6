package main

import (
	"bufio"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
)

// A Sender delivers each message to a pbtwist collector exactly once. One goroutine at a time may use it.
type Sender struct {
	address      string
	id           [16]byte
	acknowledged uint64   // The collector has synced this many frames.
	queue        [][]byte // These are the frames after those.
	conn         net.Conn
	written      uint64 // The connection has been given the frames before this one.
}

const (
	maxQueue = 100000
	maxFrame = 16 << 20
)

func NewSender(address string) (*Sender, error) {
	s := &Sender{address: address}
	_, err := rand.Read(s.id[:])
	return s, err
}

// Add queues a message, in an envelope with its schema and the present time.
func (s *Sender) Add(message proto.Message) error {
	kind := message.ProtoReflect().Descriptor()
	files, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: withImports(kind.ParentFile(), map[string]bool{})})
	if err != nil {
		return err
	}
	data, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	// These are the fields 1 to 4 of envelope.proto.
	frame := protowire.AppendVarint(protowire.AppendTag(nil, 1, protowire.VarintType), uint64(time.Now().UnixMicro()))
	for i, value := range [][]byte{files, []byte(kind.FullName()), data} {
		frame = protowire.AppendBytes(protowire.AppendTag(frame, protowire.Number(2+i), protowire.BytesType), value)
	}
	if len(frame) > maxFrame || len(s.queue) >= maxQueue {
		return errors.New("the message is too large, or the queue is full")
	}
	s.queue = append(s.queue, frame)
	return nil
}

// Flush returns once all that was added is synced. After an error the rest stays queued, for the next Flush.
func (s *Sender) Flush(timeout time.Duration) error {
	deadline := time.Now().Add(timeout)
	for len(s.queue) > 0 {
		if err := s.deliver(deadline); err != nil {
			s.Disconnect()
			if time.Until(deadline) < time.Second {
				return fmt.Errorf("%d messages went unacknowledged: %w", len(s.queue), err)
			}
			time.Sleep(500 * time.Millisecond)
		}
	}
	return nil
}

func (s *Sender) Disconnect() {
	if s.conn != nil {
		s.conn.Close()
		s.conn = nil
	}
}

func (s *Sender) deliver(deadline time.Time) error {
	if s.conn == nil {
		if err := s.connect(deadline); err != nil {
			return err
		}
	}
	s.conn.SetDeadline(deadline)
	out := bufio.NewWriter(s.conn)
	for _, frame := range s.queue[s.written-s.acknowledged:] {
		out.Write(binary.BigEndian.AppendUint32(nil, uint32(len(frame))))
		out.Write(frame)
		s.written++
	}
	err := out.Flush()
	for err == nil && len(s.queue) > 0 {
		err = s.readCount()
	}
	return err
}

// connect asks for acknowledgements. The first count says where to go on, so nothing is sent twice.
func (s *Sender) connect(deadline time.Time) (err error) {
	if s.conn, err = (&net.Dialer{Deadline: deadline}).Dial("tcp", s.address); err != nil {
		return err
	}
	s.conn.SetDeadline(deadline)
	request := append([]byte("\xff\xff\xff\xff\xffpb1"), s.id[:]...)
	if _, err = s.conn.Write(binary.BigEndian.AppendUint64(request, s.acknowledged)); err != nil {
		return err
	}
	greeting := make([]byte, 8)
	if _, err = io.ReadFull(s.conn, greeting); err != nil || string(greeting) != "pbtwist1" {
		return fmt.Errorf("no collector with acknowledgements answered (%q, %v)", greeting, err)
	}
	err = s.readCount()
	s.written = s.acknowledged
	return err
}

func (s *Sender) readCount() error {
	var count uint64
	if err := binary.Read(s.conn, binary.BigEndian, &count); err != nil {
		return err
	}
	if count < s.acknowledged || count-s.acknowledged > uint64(len(s.queue)) {
		return fmt.Errorf("the collector has counted %d messages, which is not what was sent", count)
	}
	s.queue, s.acknowledged = s.queue[count-s.acknowledged:], count
	return nil
}

func withImports(file protoreflect.FileDescriptor, seen map[string]bool) (files []*descriptorpb.FileDescriptorProto) {
	if seen[file.Path()] {
		return nil
	}
	seen[file.Path()] = true
	for i := 0; i < file.Imports().Len(); i++ {
		files = append(files, withImports(file.Imports().Get(i), seen)...)
	}
	return append(files, protodesc.ToFileDescriptorProto(file))
}
